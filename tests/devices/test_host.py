import psutil
import pytest

from oomguard._devices.host import host_memory

MIB = 2**20
V2_MOUNT = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "32 25 0:28 {0} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)


def limits_under(root, cgroup, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if isinstance(text, int) else text)
    host = host_memory(root)
    return host.total / MIB, host.available / MIB


def test_v2_takes_the_tightest_ancestor_and_counts_cache_as_available(tmp_path):
    files = {
        "jobs/7/step/memory.max": "max\n",
        "jobs/7/memory.max": 100 * MIB,
        "jobs/7/memory.current": 50 * MIB,
        "jobs/memory.max": 200 * MIB,
        "jobs/memory.current": 190 * MIB,
        "jobs/memory.stat": f"active_file 1\ninactive_file {20 * MIB}\n",
    }
    assert limits_under(tmp_path, "0::/jobs/7/step\n", V2_MOUNT.format("/"), files) == (100, 30)


@pytest.mark.parametrize("group", ["/docker/abc", "/"])
def test_v1_in_a_container_that_mounts_only_its_own_group(tmp_path, group):
    files = {
        "memory/memory.limit_in_bytes": 128 * MIB,
        "memory/memory.usage_in_bytes": 100 * MIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}\n",
        "cpu/memory.limit_in_bytes": 1,
    }
    cgroup = f"5:memory:{group}\n4:cpu,cpuacct:{group}\n0::/\n"
    assert limits_under(tmp_path, cgroup, V1_MOUNTS.format("/docker/abc"), files) == (128, 38)


def test_usage_over_the_limit_leaves_nothing(tmp_path):
    files = {"memory.max": 10 * MIB, "memory.current": 11 * MIB}
    assert limits_under(tmp_path, "0::/\n", V2_MOUNT.format("/"), files) == (10, 0)


def test_with_no_limit_or_no_cgroups_it_is_the_machine(tmp_path):
    machine = psutil.virtual_memory().total
    assert host_memory(tmp_path).total == machine
    files = {"memory/memory.limit_in_bytes": 9223372036854771712}
    assert limits_under(tmp_path, "5:memory:/\n", V1_MOUNTS.format("/"), files)[0] == machine / MIB
