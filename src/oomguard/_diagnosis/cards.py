"""What a log's opening lines say about the GPU."""

import re
from dataclasses import dataclass
from itertools import islice

from oomguard._diagnosis.log import SIZE, Found, Log, size_in
from oomguard._sizes import GIB

# From 2.5 on, TensorFlow logs a GPU's name and not its size. This is the smallest size, in GiB,
# sold under each name. A name comes before any shorter name that it starts with.
_SIZES = {
    "H200": 141, "H100": 80, "A100": 40, "A40": 45, "L40": 45, "A6000": 48, "A5000": 16, "A30": 24,
    "A10": 22, "L4": 22, "V100": 16, "P100": 12, "P40": 22, "T4": 15, "K80": 11, "K40": 11,
    "TITANRTX": 24, "TITANV": 12, "TITANX": 12, "RTX5090": 24, "RTX4090": 16, "RTX4080": 12,
    "RTX4070": 8, "RTX4060": 8, "RTX3090": 24, "RTX3080": 8, "RTX3070": 8, "RTX3060": 6,
    "RTX2080Ti": 11, "RTX2080": 8, "RTX2070": 8, "RTX2060": 6, "GTX1080Ti": 11, "GTX1080": 8,
    "GTX1070": 8, "GTX1660": 6,
}  # fmt: skip
_MOST_GPUS = 64


@dataclass(frozen=True)
class LoggedGpu:
    """A GPU as a log describes it. Sizes are in bytes.

    Attributes:
        total: The GPU's memory. Where only its name gives that, it is a lower bound.
        free: What was free when TensorFlow started.
        limit: The most that TensorFlow's allocator could take.
        refused: A request that the driver refused, although it was within the limit.
    """

    total: int | None = None
    free: int | None = None
    limit: int | None = None
    refused: int | None = None


def read_gpu(log: Log, index: int) -> LoggedGpu:
    """Reads the lines about TensorFlow's `GPU:index`."""

    def listed(*phrases: str) -> int | None:
        for phrase in phrases:
            if matches := list(islice(log.matches(phrase, SIZE), _MOST_GPUS)):
                return size_in(matches[index if index < len(matches) else 0])
        return None

    created = log.match(
        f"GPU:{index} with", SIZE + r"memory(?:.{0,50}?name:(?P<name>[^,]{1,60}),)?"
    )
    return LoggedGpu(
        total=listed("total memory:", "deviceMemorySize:") or _size_by_name(created),
        free=listed("free memory:"),
        limit=size_in(created),
        refused=size_in(log.match("failed to allocate", SIZE + r"\(\d+bytes\) from device")),
    )


def _size_by_name(created: Found | None) -> int | None:
    name = created["name"] if created else ""
    if "MIG" in name:
        return None
    if stated := re.search(r"-(\d{1,3})GB", name):
        return int(stated[1]) * GIB
    known = (size * GIB for model, size in _SIZES.items() if re.search(model + r"(?!\d)", name))
    return next(known, None)
