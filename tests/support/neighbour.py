"""Another process that holds GPU memory. It uses only CUDA's driver, real or simulated."""

import ctypes
import subprocess
import sys

MIB = 2**20


class Neighbour:
    """Takes all of a GPU but `leaving_mib`, until `leave()` or the end of a `with` block."""

    def __init__(self, uuid, leaving_mib, env):
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, str(leaving_mib)],
            env={**env, "CUDA_VISIBLE_DEVICES": uuid},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._process.pid
        self.holds = int(self._process.stdout.readline())

    @property
    def alive(self):
        return self._process.poll() is None

    def leave(self):
        if self.alive:
            self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.leave()


def hold(leaving):
    driver = ctypes.CDLL("libcuda.so.1")
    context, pointer = ctypes.c_void_p(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    size = max(MIB, free.value - leaving)
    assert driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    print(size, flush=True)
    sys.stdin.read()  # ends when the test closes the pipe, or dies


if __name__ == "__main__":
    hold(int(sys.argv[1]) * MIB)
