"""`oomguard.status`: GPU and host memory, read without TensorFlow."""

from dataclasses import dataclass

from oomguard._devices.host import HostMemory, host_memory
from oomguard._devices.nvml import Gpu, read_gpus
from oomguard._sizes import format_size


@dataclass(frozen=True)
class Status:
    """The machine's memory at one moment. `notes` says why any part of it is missing."""

    gpus: list[Gpu]
    host: HostMemory
    notes: list[str]

    def __str__(self) -> str:
        lines = []
        for gpu in self.gpus:
            lines += [str(gpu), *(f"  {process}" for process in gpu.processes)]
        available, total = format_size(self.host.available), format_size(self.host.total)
        host = f"Host: {available} available of {total}"
        return "\n".join([*(lines or ["No GPU found"]), host, *self.notes])


def status() -> Status:
    """Returns each GPU's memory, the processes using it, and host memory.

    Like nvidia-smi, it shows every GPU whatever `CUDA_VISIBLE_DEVICES` says.
    """
    notes: list[str] = []
    return Status(read_gpus(notes), host_memory(), notes)
