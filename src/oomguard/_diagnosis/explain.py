"""The one diagnosis, for live errors and for logs."""

import dataclasses
import traceback

from oomguard._diagnosis.classify import diagnosis_of, is_out_of_memory, log_of
from oomguard._diagnosis.clues import Clues, read_clues
from oomguard._diagnosis.facts import LiveFacts
from oomguard._diagnosis.from_facts import describe_facts, describe_layers, suspects_in_facts
from oomguard._diagnosis.from_log import suspects_in_log
from oomguard._diagnosis.log import Log
from oomguard._diagnosis.look_alikes import diagnose_look_alike, diagnose_placement
from oomguard._diagnosis.remedies import Case, remedies_for
from oomguard._diagnosis.result import Diagnosis
from oomguard._diagnosis.roles import role_of
from oomguard._diagnosis.suspects import Odds, rank
from oomguard._diagnosis.symptoms import Kind, Symptom, find_symptom
from oomguard._sizes import format_size


def diagnose(failure: BaseException | str | None, facts: LiveFacts | None = None) -> Diagnosis:
    """Says why `failure` happened: an exception, a log, or None for a stop before any failure."""
    if isinstance(failure, BaseException) and (known := diagnosis_of(failure)):
        return known
    log, frames, symptom = _read(failure)
    if symptom.kind is Kind.PLACEMENT:
        return diagnose_placement(log, symptom)
    if symptom.kind is Kind.OTHER:
        return diagnose_look_alike(log, symptom)

    facts = facts or LiveFacts()
    clues = _with_facts(read_clues(log, symptom), facts)
    role = role_of(clues, frames)
    suspects = []
    if symptom.kind not in (Kind.HOST, Kind.DATA_SOURCE, Kind.KILLED) and not clues.on_host:
        suspects += suspects_in_facts(facts, clues.requested)
    if symptom.kind is not Kind.POOL:
        # Outside the pool, neither the job's size nor the pool's limit is what failed.
        suspects = [suspect for suspect in suspects if suspect.cause == "gpu-busy"]
    # What was measured outranks what a tensor's name and shape suggest.
    if failure is not None and not any(suspect.odds is Odds.CERTAIN for suspect in suspects):
        suspects += suspects_in_log(clues, role)
    if facts.total and facts.on_gpu:
        measured = {suspect.cause for suspect in suspects_in_facts(facts, clues.requested)}
        ruled_out = {"gpu-busy", "limit-too-low"} - measured
        suspects = [suspect for suspect in suspects if suspect.cause not in ruled_out]

    cause, other_causes, reasons = rank(suspects)
    evidence = [*reasons, *_describe_request(clues, facts), *describe_facts(facts)]
    if cause == "model-too-large":
        evidence += describe_layers(facts)
    return Diagnosis(
        cause=cause,
        other_causes=other_causes,
        evidence=evidence or [f'It says "{symptom.phrase}", and gives no sizes.'],
        remedies=remedies_for(cause, other_causes, Case(clues, role, facts)),
        requested_bytes=clues.requested,
        tensor_shape=clues.shape,
    )


def explain(error_or_text: BaseException | str) -> Diagnosis:
    """Says whether an exception or a log is out of memory, why, and what to do."""
    return diagnose(error_or_text)


def _read(failure: BaseException | str | None) -> tuple[Log, Log, Symptom]:
    """Returns the text, the traceback's frames, and what failed."""
    if failure is None:
        return Log(""), Log(""), Symptom(Kind.POOL, "out of memory")
    if isinstance(failure, str):
        log = Log(failure)
        return log, log, find_symptom(log)
    log = log_of(failure)
    calls = (frame.f_code.co_name for frame, _ in traceback.walk_tb(failure.__traceback__))
    frames = Log(" ".join([*(f"in {call};" for call in calls), log.ending]))
    symptom = find_symptom(log)
    if symptom.is_oom and not is_out_of_memory(failure):
        symptom = Symptom(Kind.OTHER)  # another exception, which only quotes such words
    elif isinstance(failure, MemoryError) and not symptom.is_oom:
        symptom = Symptom(Kind.HOST, "MemoryError")
    return log, frames, symptom


def _with_facts(clues: Clues, facts: LiveFacts) -> Clues:
    """Adds what an exception's text leaves out. What is in use now is not what was in use then."""
    if facts.limit is None:
        return clues
    capped_cpu = not facts.on_gpu and not clues.log.has("allocator cpu", "allocator mklcpu")
    host_pipeline = facts.on_gpu and clues.symptom.kind is Kind.DATA_SOURCE
    return dataclasses.replace(
        clues,
        limit=facts.limit,
        on_gpu=facts.on_gpu and clues.on_gpu,
        on_host=host_pipeline or (clues.on_host and not capped_cpu),
    )


def _describe_request(clues: Clues, facts: LiveFacts) -> list[str]:
    size = format_size(clues.requested) if clues.requested else None
    tensor = f"a tensor of shape {clues.shape}" if clues.shape else None
    lines = []
    if size or tensor:
        verb = (
            "The largest request seen was" if clues.symptom.kind is Kind.KILLED else "It failed on"
        )
        operation = f" in {clues.operation}" if clues.operation else ""
        lines.append(f"{verb} {' for '.join(filter(None, (size, tensor)))}{operation}.")
    if clues.limit and clues.in_use is not None and not facts.limit:
        lines.append(
            f"{format_size(clues.in_use)} was in use, of a limit of {format_size(clues.limit)}."
        )
    return lines
