"""Finds what failed, from the tables in `wordings`. `from_log` works out why."""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass

from oomguard._diagnosis import wordings
from oomguard._diagnosis.log import Log, Wording


class Kind(enum.Enum):
    POOL = "TensorFlow's allocator refused a request"
    DATA_SOURCE = "the input pipeline or a generator ran out"
    HOST = "the machine's memory ran out"
    CONTEXT = "CUDA had too little free memory to start"
    TAKEN = "CUDA found the GPU busy or unavailable"
    OUTSIDE_POOL = "a CUDA library found no free memory outside TensorFlow's pool"
    LIBRARY = "a CUDA library did not start, and gave no reason"
    FOREIGN = "code that is not TensorFlow's ran out of memory"
    UNREAD = "the message is missing"
    DRIVER = "the driver refused TensorFlow a region"
    KILLED = "the process was killed"
    PLACEMENT = "an operation asked for a device that cannot run it"
    OTHER = "something other than memory, or nothing"


@dataclass(frozen=True)
class Symptom:
    """What failed, the words that show it, and where in the log they end."""

    kind: Kind
    phrase: str = ""
    position: int = 0

    @property
    def is_oom(self) -> bool:
        return self.kind not in (Kind.PLACEMENT, Kind.OTHER)


_PROGRESS = r"loss[:=]|accuracy|s/step|step\d"
_CUT_OFF = re.compile(r"(ResourceExhaustedError)(:?$|:? +(Graph execution error|Traceback))")
_OTHER_RESOURCES = (
    *wordings.FULL_DISK,
    *wordings.TOO_MANY_FILES,
    *wordings.MESSAGE_SIZE,
    *wordings.TIME_LIMIT,
    *wordings.STOPPED,
)


def find_symptom(log: Log) -> Symptom:
    """Returns the failure that a log or an error shows. A root cause outranks later errors."""
    pool, host = _find(log, Kind.POOL, wordings.POOL), _find(log, Kind.HOST, wordings.HOST)
    in_source = (pool or host) and not log.has(wordings.COPY)
    # The allocator's messages also follow an OOM on the host, so they win only if they name a GPU.
    names_a_gpu = log.match("allocator", r"\(?GPU_?\d_?bfc(?!\)ran out)") or log.match(
        "Allocator (GPU", rf"[\w]{{1,10}}\){wordings.ALLOCATOR_WARNING}{wordings.FATAL}"
    )
    return (
        (_find(log, Kind.DATA_SOURCE, wordings.DATA_SOURCE) if in_source else None)
        or (pool if names_a_gpu else None)
        or host
        or pool
        or _find(log, Kind.CONTEXT, wordings.CONTEXT)
        or _find(log, Kind.TAKEN, wordings.TAKEN)
        or _find(log, Kind.PLACEMENT, wordings.PLACEMENT)
        or _find(log, Kind.OUTSIDE_POOL, wordings.OUTSIDE_POOL)
        or _find(log, Kind.OTHER, wordings.BROKEN_INSTALLATION)
        or _find(log, Kind.LIBRARY, wordings.LIBRARY)
        or _find(log, Kind.OTHER, _OTHER_RESOURCES)
        or _find(log, Kind.POOL, wordings.DUMP)
        or _killed(log)
        or _driver(log)
        or _find(log, Kind.FOREIGN, wordings.ANY_ALLOCATION)
        or _find(log, Kind.OTHER, wordings.POISONED_CONTEXT)
        or _find(log, Kind.OTHER, wordings.NO_REASON_GIVEN)
        or _cut_off(log)
        or Symptom(Kind.OTHER)
    )


def _find(log: Log, kind: Kind, table: Iterable[str | Wording]) -> Symptom | None:
    """Returns the earliest wording of `table` in the log."""
    rows = (Wording(row) if isinstance(row, str) else row for row in table)
    firsts = ((row.phrase, log.match(*row)) for row in rows)
    symptoms = (Symptom(kind, phrase, found.start) for phrase, found in firsts if found)
    return min(symptoms, key=lambda symptom: symptom.position, default=None)


def _driver(log: Log) -> Symptom | None:
    """Finds a refusal by the driver. The allocator survives one, if training goes on after it."""
    refusals = (found.end for row in wordings.DRIVER for found in log.matches(*row))
    last = max(refusals, default=None)
    if last is None or log.near(last, _PROGRESS):
        return None
    return Symptom(Kind.DRIVER, "failed to allocate ... from device", last)


def _killed(log: Log) -> Symptom | None:
    match = re.search(wordings.KILLED, log.ending, re.IGNORECASE)
    if not match and log.has(*wordings.HOST_WARNINGS):
        match = re.search(wordings.VANISHED, log.ending, re.IGNORECASE)
    return Symptom(Kind.KILLED, match[0].strip(), log.length) if match else None


def _cut_off(log: Log) -> Symptom | None:
    """Finds a ResourceExhaustedError whose message is cut off, which is most often an OOM."""
    match = _CUT_OFF.search(log.ending)
    if not match or re.search(r"ResourceExhaustedError: +(?!Graph exec)\S", log.ending):
        return None
    return Symptom(Kind.UNREAD, match[1], log.length)
