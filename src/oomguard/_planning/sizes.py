"""Which piece size or image size to try next. Pure arithmetic."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# How much more memory there must be before a size that failed is worth another try.
_RELIEF = 1.25
_LEAST_SHRINK = 0.97
HALF_THE_AREA = math.sqrt(0.5)


@dataclass(frozen=True)
class Failure:
    """A piece that ran out of memory.

    Attributes:
        sample_bytes: The size of one of its samples, which stands for their length or resolution.
        available: What was free for the step at the time.
    """

    samples: int
    sample_bytes: float
    available: int

    def rules_out(self, samples: int, sample_bytes: float) -> bool:
        """Whether another piece costs no less, be the cost linear or quadratic in length."""
        ratio = sample_bytes / self.sample_bytes if self.sample_bytes else 1.0
        return samples * min(ratio, ratio**2) >= self.samples


def has_eased(before: int, now: int) -> bool:
    return now > before * _RELIEF


def still_relevant(failures: Sequence[Failure], available: int) -> list[Failure]:
    """Forgets the failures that happened with much less memory than there is now."""
    return [failure for failure in failures if not has_eased(failure.available, available)]


def even_bounds(size: int, count: int) -> list[tuple[int, int]]:
    """Cuts `size` samples into `count` runs that differ by at most one, the longer ones first.

    >>> even_bounds(10, 3)
    [(0, 4), (4, 7), (7, 10)]
    """
    length, longer = divmod(size, count)
    return list(itertools.pairwise(i * length + min(i, longer) for i in range(count + 1)))


def piece_size(size: int, count: int) -> int:
    return math.ceil(size / count)


def most_pieces(size: int, min_batch_size: int) -> int:
    return max(size // min_batch_size, 1)


def fewest_pieces(size: int, most: int, fits: Callable[[int], bool], guess: int) -> int | None:
    """Returns the smallest count from 2 to `most` whose pieces fit, or None.

    Asking `fits` is slow, so the search spreads out from `guess`.
    """
    too_few, enough, stride = 1, most + 1, 1
    while too_few + 1 < enough:
        count = guess if too_few < guess < enough else (too_few + enough) // 2
        if fits(piece_size(size, count)):
            enough, guess = count, count - stride
        else:
            too_few, guess = count, count + stride
        stride *= 2
    return enough if enough <= most else None


def avoiding(
    failures: Sequence[Failure], size: int, sample_bytes: float, count: int, most: int
) -> int:
    """Starts from `count` pieces, and halves them until they are smaller than what has failed."""
    while count < most and any(
        failure.rules_out(piece_size(size, count), sample_bytes) for failure in failures
    ):
        count = min(math.ceil(size / math.ceil(piece_size(size, count) / 2)), most)
    return count


def stock_may_fit(size: int, piece: int, available: int, safety_bytes: int) -> bool:
    """Whether the guard's own `safety_bytes` could be why a piece failed and the batch would not.

    The piece's activations took at least what the guard left, and the batch's take that in
    proportion.
    """
    return safety_bytes > 0 and (available - safety_bytes) * size <= available * piece


def shrink_factor(need: int, fixed: int, budget: float) -> float:
    """Returns by how much to multiply an image's sides for `need` to come down to `budget`.

    All of `need` but `fixed` goes with the area. Where the estimate has proved wrong, or there is
    none, the area is halved.
    """
    if fixed < budget < need:
        return min(math.sqrt((budget - fixed) / (need - fixed)), _LEAST_SHRINK)
    return HALF_THE_AREA
