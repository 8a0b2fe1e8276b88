"""Sizes in bytes, as people type and read them."""

import math
import numbers
import re
from fractions import Fraction

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

Size = int | float | str

# Memory is sold and reported in powers of two whatever the spelling: a "16 GB" GPU has 16 GiB.
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(
    r"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?)\s*((?P<percent>%)|((?P<unit>[kmgt])i?)?(b|bytes?)?)"
)


def parse_size(size: Size, *, total: int | None = None, name: str = "size") -> int:
    """Returns `size` in bytes. A percentage is of `total`; `name` is the argument, for errors.

    >>> parse_size("512 mb"), parse_size("25%", total=4096)
    (536870912, 1024)
    """
    expected = f'`{name}` should be a number of bytes or a size such as "6GiB", "512 MB" or "80%"'
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"{expected}. Received: {size!r}")
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        hint = " Use a point for decimals and no thousands separator." if "," in str(size) else ""
        raise ValueError(f"{expected}. Received: {size!r}.{hint}")
    number = Fraction(match["number"])
    if match["percent"]:
        if total is None:
            raise ValueError(f"`{name}` has no total to take {size!r} of. Give a size in bytes.")
        if number > 100:
            raise ValueError(f"`{name}` should be at most 100%. Received: {size!r}")
        return math.floor(total * number / 100)
    if not match["unit"] and 0 < number < KIB and number.denominator != 1:
        raise ValueError(
            f"{expected}. Received: {size!r}, which has no unit. "
            f'Write "{float(number):g}GiB" for a size, or a percentage for a share.'
        )
    return math.floor(number * _UNITS[match["unit"] or ""])


def format_size(size: float) -> str:
    """Returns `size` bytes in the largest unit that leaves a whole part.

    >>> format_size(5825757184), format_size(100 * MIB), format_size(12)
    ('5.43 GiB', '100 MiB', '12 B')
    """
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            count = size / unit
            return f"{count:.0f} {name}" if abs(count) >= 100 else f"{count:.3g} {name}"
    return f"{size:.0f} B"
