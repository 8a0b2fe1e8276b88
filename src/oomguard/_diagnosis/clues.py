"""The numbers and names that a log gives about a failed allocation."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

from oomguard._diagnosis.cards import LoggedGpu, read_gpu
from oomguard._diagnosis.log import SIZE, Log, size_in
from oomguard._diagnosis.symptoms import ALLOCATOR_WARNING, FATAL, Kind, Symptom

_REQUESTS = (
    (ALLOCATOR_WARNING, FATAL + SIZE + r"(?:\(rounded to (?P<rounded>\d{1,20})(?:Bytes)?\))?"),
    ("Out of memory while trying to allocate", SIZE),
    ("Out of memory allocating", SIZE),
    ("Failed to allocate request for", SIZE + r"(?:\((?P<exact>\d{1,20})B\))?"),
    ("ran out of GPU memory when allocating", SIZE),
    ("ran out of memory when allocating", SIZE),
    ("cuMemAllocAsync failed to allocate", SIZE),
    ("Attempting to allocate", SIZE + r"\. That was not"),
    ("Failed to allocate the requested memory size (", SIZE),
    ("failed to allocate", SIZE + "for new constant"),
    ("CUDA out of memory. Tried to allocate", SIZE),
)
_HOST_REQUESTS = (
    ("failed to alloc", SIZE + "on host"),
    ("pinned host memory of size:", SIZE),
    ("MemoryError: Unable to allocate", SIZE),
)
# These are warnings, so they give the request's size only if no error does.
_WARNINGS = {
    Kind.DRIVER: ("failed to allocate", SIZE + r"\((?P<exact>\d{1,20})bytes\) from device"),
    Kind.KILLED: ("Allocation of", SIZE + "exceeds"),
}
_DIMENSIONS = r"(?P<shape>\d{1,19}(?:,\d{1,19}){0,15})"
_SHAPES = (
    ("when allocating tensor with shape", rf"\[{_DIMENSIONS}\]"),
    ("when allocating tensor of shape", rf"\[{_DIMENSIONS}\]"),
    ("when allocating tensor with shape", r"(?P<shape>(?:dim\{size:\d{1,19}\}){1,16})"),
    ("for an array with shape", rf"\({_DIMENSIONS},?\)"),
)
_LAYER_ARGUMENT = ("Arguments received by", rf".{{0,200}}?shape=\({_DIMENSIONS},?\)")
_DTYPE = r"and (?:data)?type (half|double|b?float|u?int|bool|complex)(8|16|32|64|128)?"
_DEFAULT_BITS = {"half": 16, "double": 64, "bool": 8}
_NAME = r"(?P<name>[\w./<>-]{1,200})"
_NODES = (
    ("[[node", ":?" + _NAME),
    ("[[{{node", _NAME),
    ("[Op:", _NAME + r"\](?:name:(?P<scope>[\w./-]{1,100}/))?"),
)
_ALLOCATOR = r"(?P<name>\w{0,30}?(?:bfc(?:_cpu_allocator_for_gpu)?|cpu|async_\d))"
_ALLOCATORS = (
    ("Allocator (", r"(?P<name>\w{1,40})\)" + ALLOCATOR_WARNING + FATAL),
    ("by allocator", _ALLOCATOR),
    ("with allocator", _ALLOCATOR),
)


@dataclass(frozen=True, kw_only=True)
class Clues:
    """What a log says about its first fatal request. Sizes are bytes.

    Attributes:
        operation: The name of the node that failed, or else its type.
        on_host: Whether the request was for host RAM. A capped CPU allocator counts as a device.
        on_gpu: False if the allocator that failed is known not to be a GPU's.
        limit, in_use: From the allocator's dump.
        epoch: The epoch under way.
        trial: How many models a search or a loop had started.
    """

    log: Log
    symptom: Symptom
    requested: int | None
    shape: list[int] | None
    operation: str
    on_host: bool
    on_gpu: bool
    limit: int | None
    in_use: int | None
    card: LoggedGpu
    epoch: int
    trial: int

    @property
    def demand(self) -> int:
        """The least that the job needs."""
        return (self.in_use or 0) + (self.requested or 0)


def read_clues(log: Log, symptom: Symptom) -> Clues:
    shape, tensor_size = _tensor(log)
    allocator = match["name"].lower() if (match := log.earliest(_ALLOCATORS)) else ""
    index = re.match(r"gpu_?(\d+)_?bfc", allocator)
    gpu = read_gpu(log, int(index[1]) if index else 0)
    on_cpu = "cpu" in allocator or (not allocator and _ran_on_cpu(log, symptom))
    epochs = [int(match[1]) for match in log.matches("Epoch", r"(\d{1,6})/\d")]
    trials = [int(match[1]) for match in log.matches("Trial", r"#?(\d{1,6})(?:Complete|finish)")]
    return Clues(
        log=log,
        symptom=symptom,
        requested=_request(log, symptom, tensor_size),
        shape=shape,
        operation=_operation(log, symptom),
        on_host="host" in allocator or (on_cpu and "bfc" not in allocator),
        on_gpu=not on_cpu,
        limit=size_in(log.match("Limit:", SIZE + "(?=.{0,200}InUse:)")) or gpu.limit,
        in_use=size_in(log.match("InUse:", "(?<!MaxInUse:)" + SIZE + "(?=.{0,200}MaxInUse)")),
        card=gpu,
        epoch=epochs[-1] if epochs else 0,
        trial=max([_restarts(epochs), *(trial + 1 for trial in trials)]),
    )


def _tensor(log: Log) -> tuple[list[int] | None, int | None]:
    """Returns the shape that failed, and its size where the log names its type."""
    match = log.earliest(_SHAPES)
    source = match or log.match(*_LAYER_ARGUMENT)
    if not source:
        return None, None
    shape = [int(digits) for digits in re.findall(r"\d+", source["shape"])]
    dtype = match and log.near(match.end(), _DTYPE, reach=30)
    if not dtype:
        return shape, None
    bits = int(dtype[2] or _DEFAULT_BITS.get(dtype[1], 32))
    return shape, math.prod(shape) * bits // 8


def _request(log: Log, symptom: Symptom, tensor_size: int | None) -> int | None:
    match = log.earliest(_REQUESTS + (() if symptom.kind is Kind.POOL else _HOST_REQUESTS))
    if not match and symptom.kind in _WARNINGS:
        match = log.match(*_WARNINGS[symptom.kind])
    if not match:
        return tensor_size
    groups = match.groupdict()
    if groups.get("exact") or not groups["unit"]:
        return int(groups.get("exact") or groups["number"].partition(".")[0])
    # The log rounds to three or four digits. If the tensor's size agrees, it is the exact one.
    about = int(groups.get("rounded") or size_in(match) or 0)
    return tensor_size if tensor_size and abs(tensor_size - about) <= 256 + about / 100 else about


def _operation(log: Log, symptom: Symptom) -> str:
    if symptom.kind is Kind.DATA_SOURCE:
        return ""
    if node := log.earliest(_NODES, start=symptom.position):
        return (node.groupdict().get("scope") or "") + node["name"]
    asker = log.match("requested by op", _NAME.replace("})", "}?)") + "(?:If th|Current alloc|$)")
    return asker["name"] if asker else ""


def _ran_on_cpu(log: Log, symptom: Symptom) -> bool:
    if symptom.phrase == "Out of memory allocating":  # XLA's own CPU runtime
        return True
    return bool(log.near(symptom.position, r"device:CPU:0\}\}[a-z]+$", reach=-60))


def _restarts(epochs: list[int]) -> int:
    """Counts the runs in a row. Workers that each print "Epoch 1" side by side count as one."""
    return 1 + sum(earlier > later == 1 for earlier, later in pairwise(epochs))
