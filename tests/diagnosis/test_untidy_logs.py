"""A log with colours, prefixes or lost line breaks gives the same answer as a clean one."""

import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oomguard
from oomguard._diagnosis.log import CHUNK
from tests.diagnosis.logs import BY_CAUSE, HARMLESS, STAMP

any_log = st.sampled_from(list(BY_CAUSE.values()))


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines())


CHANGES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "colour": lambda text: re.sub(r"\w+", "\x1b[0;31m\\g<0>\x1b[0m", text),
    "pasted colour": lambda text: re.sub(r"\w+", "[1;32m\\g<0>[0m", text),
    "notebook file": lambda text: re.sub(r"\w+", r"\\u001b[31m\g<0>\\u001b[0m", text),
    "progress bars": lambda text: text.replace(STAMP, f"\b\b\r 3/10 ━━━━ 2s 5ms/step{STAMP}"),
    "compose": each_line("trainer_1  | {}"),
    "docker times": each_line("2024-05-06T07:08:09.123456789Z {}"),
    "mpi": each_line("[1,0]<stderr>:{}"),
    "srun": each_line("12: {}"),
    "kaggle": each_line("81.5s 207 {}"),
    "line numbers": each_line("    42\t{}"),
    "syslog": each_line("May  6 07:08:09 node7 python[311]: {}"),
    "breaks lost": lambda text: text.replace("\n", " "),
    "breaks dropped": lambda text: text.replace("\n", ""),
    "breaks doubled": lambda text: text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_whole_diagnosis_is_unchanged(change):
    for log in BY_CAUSE.values():
        assert oomguard.explain(CHANGES[change](log)) == oomguard.explain(log)


@given(any_log, st.integers(40, 160))
def test_wrapping_at_any_column(log, width):
    wrapped = re.sub(f"(.{{{width}}})", "\\1\n", log)
    assert oomguard.explain(wrapped) == oomguard.explain(log)


@pytest.mark.parametrize("cause", ["gpu-busy", "model-too-large", "fragmentation"])
def test_repeated_dumps(cause):
    assert oomguard.explain(BY_CAUSE[cause] * 5) == oomguard.explain(BY_CAUSE[cause])


def test_a_failure_after_a_flood_of_harmless_warnings():
    log = BY_CAUSE["fragmentation"]
    assert oomguard.explain(HARMLESS * 20_001 + log) == oomguard.explain(log)


@pytest.mark.parametrize("change", ["colour", "compose", "breaks dropped"])
def test_a_log_is_read_in_chunks_that_may_end_anywhere(change):
    log = BY_CAUSE["limit-too-low"]
    untidy = CHANGES[change](log)
    for cut in range(0, len(untidy), len(untidy) // 12):
        assert oomguard.explain("\n".rjust(CHUNK - cut) + untidy) == oomguard.explain(log)


def test_memory_stays_near_the_size_of_the_log():
    log = f"{STAMP} I bfc_allocator.cc:4] InUse at 7f00 of size 1280 next 1\n" * 150_000
    log += BY_CAUSE["fragmentation"]
    tracemalloc.start()
    try:
        assert oomguard.explain(log).cause == "fragmentation"
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * len(log)


@given(st.sampled_from(["gpu-busy", "limit-too-low", "fragmentation"]), st.data())
def test_an_end_cut_off_after_the_dump(cause, data):
    log = BY_CAUSE[cause]
    cut = oomguard.explain(log[: data.draw(st.integers(log.index("NumAllocs"), len(log)))])
    assert (cut.cause, cut.requested_bytes) == (cause, oomguard.explain(log).requested_bytes)


@given(any_log, st.data(), st.text() | st.text("0123456789.,[]\x1b\x07\x9b", max_size=40))
def test_any_damage_gives_a_diagnosis_that_cannot_steer_a_terminal(log, data, noise):
    start, end = (data.draw(st.integers(1, len(log))) for _ in range(2))
    text = str(oomguard.explain(log[:start] + noise + log[end:]))
    assert text.replace("\n", "").isprintable()
