"""Compiles the rig, once for each TensorFlow and each edit of the sources."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[2] / "build" / "simulated_gpu"


@cache
def driver(old=False):
    """The folder with the stand-in CUDA and NVML libraries. An old driver lacks many functions."""
    flags = ["-DOLD_DRIVER"] if old else []
    _compile("libcuda.so.1", ["cuda.c"], variant=flags)
    return _compile("libnvidia-ml.so.1", ["nvml.c"], *flags, variant=flags).parent


@cache
def plugin():
    """The PluggableDevice for this interpreter's TensorFlow, which is not imported."""
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    framework = package / "libtensorflow_framework.so.2"
    return _compile(
        "libsimulated_gpu.so",
        ["device.c", "kernels.cc"],
        *("-DNDEBUG", "-isystem", package / "include"),  # TensorFlow's classes depend on NDEBUG.
        *("-lstdc++", framework, driver() / "libcuda.so.1", f"-Wl,-rpath,{package}"),
        variant=[sys.prefix, framework.stat().st_size],
    )


def _compile(name, sources, *flags, variant):
    texts = [file.read_text() for file in sorted(SOURCES.glob("*.[ch]*"))]
    folder = CACHE / hashlib.sha256(repr((texts, variant)).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library, unfinished = folder / name, folder / f"{name}.part"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers start together
        if not library.exists():
            compiler = [os.environ.get("CC", "cc"), "-Wall", "-shared", "-fPIC"]
            files = [SOURCES / source for source in sources]
            subprocess.run(
                [*compiler, *files, *flags, f"-Wl,-soname,{name}", "-o", unfinished], check=True
            )
            unfinished.rename(library)
    return library
