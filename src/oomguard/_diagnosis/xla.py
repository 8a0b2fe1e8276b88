"""Reads the dump that XLA prints after "BufferAssignment OOM Debugging"."""

import re
from dataclasses import dataclass
from itertools import islice

from oomguard._diagnosis.log import SIZE, Log, size_in

_BUFFER = (
    r"\d{1,3}: Size:"
    + SIZE
    + r"(?:(?!====).){0,1200}?"
    + r"(?P<parameter>Entry Parameter Sub)?shape:\w+\[(?P<shape>[\d,]{0,99})\]"
)
_MOST_BUFFERS = 15  # as many as one dump lists


@dataclass(frozen=True)
class Buffer:
    """One of the largest buffers. A parameter is a weight, a slot or the batch."""

    size: int
    shape: list[int]
    is_parameter: bool


@dataclass(frozen=True, kw_only=True)
class XlaDump:
    """The memory of a compiled function, in bytes.

    Attributes:
        parameters: Its arguments: the weights, the slots and the batch.
        temporaries: Its working memory: activations and gradients.
        buffers: The largest buffers at its peak, largest first.
    """

    parameters: int | None
    temporaries: int | None
    buffers: list[Buffer]

    @property
    def weight_shaped(self) -> bool:
        """Whether the largest buffer is a weight's: only slots and gradients repeat its shape."""
        if not self.buffers or not self.buffers[0].shape:
            return False
        alike = [buffer for buffer in self.buffers if buffer.shape == self.buffers[0].shape]
        parameters = sum(buffer.is_parameter for buffer in alike)
        # Images and their targets can be two parameters of one shape, so four axes need three.
        return parameters >= 3 or (parameters > 0 and len(alike) > 1 and len(alike[0].shape) == 2)


def read_xla_dump(log: Log) -> XlaDump:
    buffers = [
        Buffer(
            size_in(found) or 0,
            [int(digits) for digits in re.findall(r"\d+", found["shape"])],
            bool(found["parameter"]),
        )
        for found in islice(log.matches("Buffer", _BUFFER), _MOST_BUFFERS)
    ]
    return XlaDump(
        parameters=size_in(log.match("parameter allocation:", SIZE)),
        temporaries=size_in(log.match("preallocated temp allocation:", SIZE)),
        buffers=buffers,
    )
