"""Searches a log, ignoring colour codes, launchers' line prefixes and line wrapping."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction

# "27.00MiB", "190.31M", "409 MB", "512B", "1294336000 bytes" or a bare count.
SIZE = (
    r"(?P<number>(?:(?!20\d\d-\d\d-)\d){1,20}(?:\.\d{0,3})?)"  # stops before the next line's date
    r"(?:(?P<unit>(?-i:[KMGTP]))(?:i?B|(?![a-z]))|Bytes|B)?"
)

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_LINE_PREFIX = re.compile(
    rb"""\n(?:[ ]{0,8}(?:
        \[\d+,\d+\]<std(?:out|err)>:                 # mpirun and horovodrun
      | \[[A-Za-z][\w./:-]{0,80}\]:?[ ]              # kubectl, ranks
      | \([\w.]{0,40}[ ]?pid=\d+[^)\n]{0,40}\)       # Ray
      | [\w.-]{1,60}[ ]{1,30}\|[ ]                   # Docker Compose
      | \d[\d.]{0,20}[:/-][\d:/.,TZ+-]{0,40}[ ]      # dates, times, srun's rank
      | (?:\d+\.\ds[ \t])?\d{1,9}\t | \d+\.\ds[ ]\d+[ ]  # line numbers, Kaggle
      | [A-Z][a-z]{2}[ ]+\d+[ ][\d:]{8}[ ]\S+[ ]\S+:[ ]  # syslog
      | std(?:out|err)[ ]F[ ] | (?:E|\d*>)[ ]         # containerd, pytest, quoting
    )){1,4}""",
    re.VERBOSE,
)
_BLANKS_AND_CONTROLS = bytes([*range(33), 127])
_REACH = 1500
_FLOOD = 10_000


class Log:
    """Text without its white space, so that a line break lost or added changes nothing.

    Phrases and patterns are written with spaces, which are dropped from them too. Each search is
    one pass for a literal phrase, and patterns see only a short stretch next to it, so time stays
    linear whatever the length of the lines.
    """

    def __init__(self, text: str) -> None:
        plain = _COLOUR.sub(b"", b"\n" + text.encode("ascii", "ignore"))
        plain = _LINE_PREFIX.sub(b"\n", plain)
        self.ending = plain.rstrip()[-_REACH:].decode()
        self._text = plain.translate(None, _BLANKS_AND_CONTROLS).decode()
        self._lower = self._text.lower()
        self._positions: dict[str, list[int]] = {}

    def positions(self, phrase: str) -> list[int]:
        """Returns where `phrase` ends, ignoring case: at most the first and last 10,000 times."""
        needle = phrase.replace(" ", "").lower()
        if needle not in self._positions:
            head, tail = [0], [len(self._lower)]
            while len(head) <= _FLOOD and (at := self._lower.find(needle, head[-1])) >= 0:
                head.append(at + len(needle))
            while len(head) > _FLOOD >= len(tail):
                if (at := self._lower.rfind(needle, head[-1], tail[-1])) < 0:
                    break
                tail.append(at)
            self._positions[needle] = head[1:] + [at + len(needle) for at in tail[:0:-1]]
        return self._positions[needle]

    def first_of(self, phrases: Iterable[str]) -> str | None:
        """Returns the first of `phrases` that occurs anywhere."""
        return next((phrase for phrase in phrases if self.positions(phrase)), None)

    def has(self, *phrases: str) -> bool:
        return self.first_of(phrases) is not None

    def matches(self, phrase: str, pattern: str) -> Iterator[re.Match[str]]:
        """Yields the matches of `pattern` that start right after `phrase`."""
        match = _compile(pattern).match
        for position in self.positions(phrase):
            if found := match(self._text, position, position + _REACH):
                yield found

    def match(self, phrase: str, pattern: str = "") -> re.Match[str] | None:
        return next(self.matches(phrase, pattern), None)

    def earliest(self, wordings: Iterable[tuple[str, str]], start: int = 0) -> re.Match[str] | None:
        """Returns the first match from `start` on, of any (phrase, pattern)."""
        found = (
            next((match for match in self.matches(*wording) if match.start() >= start), None)
            for wording in wordings
        )
        return min(filter(None, found), key=lambda match: match.start(), default=None)

    def near(self, position: int, pattern: str, reach: int = _REACH) -> re.Match[str] | None:
        """Searches the stretch after `position`, or the one before it if `reach` is negative."""
        start, end = sorted((position, max(position + reach, 0)))
        return _compile(pattern).search(self._text, start, end)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", ""), re.IGNORECASE)


def size_in(match: re.Match[str] | None) -> int | None:
    """Returns the bytes that a match of `SIZE` stands for."""
    if match is None:
        return None
    return int(Fraction(match["number"]) * 1024 ** " kmgtp".index((match["unit"] or " ").lower()))
