"""Host memory, within the limits of the process's control groups."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

# By file system type: the limit's file, the usage's file, and the key for reclaimable cache.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@dataclass(frozen=True)
class HostMemory:
    """The RAM that this process may use, and how much of it is left, in bytes."""

    total: int
    available: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    """Returns the machine's memory, or a container's share. `root` contains `proc` and `sys`."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for kind, folder in memory_cgroups(root):
        limit_file, usage_file, cache_key = _CGROUP_FILES[kind]
        limit = _read(folder / limit_file).strip()
        if not limit.isdecimal() or int(limit) >= machine.total:
            continue
        usage = int(_read(folder / usage_file) or 0)
        cache = re.search(rf"^{cache_key} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        used = max(0, usage - (int(cache[1]) if cache else 0))
        total = min(total, int(limit))
        available = min(available, max(0, int(limit) - used))
    return HostMemory(total, available)


def memory_cgroups(root: Path = Path("/")) -> Iterator[tuple[str, Path]]:
    """Yields the type and folder of the process's memory cgroup, then of each ancestor."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, _, options = file_system.split(" ", 2)
        if kind not in groups or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        mounted_group, mount_point = mount.split()[3:5]
        # A container often has only its own group mounted, under a path that it cannot see.
        group = groups[kind]
        inside = group.is_relative_to(mounted_group) and ".." not in group.parts
        below = group.relative_to(mounted_group) if inside else PurePosixPath()
        for folder in (below, *below.parents):
            yield kind, root / mount_point.lstrip("/") / folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
