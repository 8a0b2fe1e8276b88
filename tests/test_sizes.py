import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomguard._sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("6GiB", 6 * GIB),
        (" 512 mb ", 512 * MIB),
        ("512\N{NO-BREAK SPACE}MB", 512 * MIB),
        ("1.5G", 3 * GIB // 2),
        ("2Gi", 2 * GIB),
        ("100 bytes", 100),
        ("80 %", 800),
        (4e9, 4_000_000_000),
        (4096, 4096),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed, total=1000) == size


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("1,5 GB", "point for decimals"),
        (0.8, "no unit"),
        ("120%", "at most 100%"),
        (-1, "Received: -1"),
        ("lots", "6GiB"),
        (float("nan"), "Received: nan"),
        (True, "Received: True"),
    ],
)
def test_unclear_sizes_are_refused(typed, words):
    with pytest.raises((TypeError, ValueError), match=words):
        parse_size(typed, total=1000, name="memory_limit")


@given(st.integers(0, 2**48))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)
