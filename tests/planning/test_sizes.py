import math

from hypothesis import assume, given
from hypothesis import strategies as st

from oomguard._planning import sizes as ladder
from oomguard._planning.sizes import Failure

sizes = st.integers(1, 5000)


@given(sizes, st.data())
def test_pieces_cover_the_batch_evenly(size, data):
    count = data.draw(st.integers(1, size))
    bounds = ladder.even_bounds(size, count)
    lengths = [stop - start for start, stop in bounds]

    assert [index for bound in bounds for index in range(*bound)] == list(range(size))
    assert len(bounds) == count
    assert max(lengths) == ladder.piece_size(size, count) <= min(lengths) + 1


@given(sizes, sizes)
def test_no_piece_is_below_the_minimum(size, minimum):
    bounds = ladder.even_bounds(size, ladder.most_pieces(size, minimum))

    assert min(stop - start for start, stop in bounds) >= min(minimum, size)


@given(sizes, st.integers(0, 5000), sizes)
def test_the_plan_is_the_fewest_pieces_that_fit(size, largest, guess):
    fitting = [count for count in range(2, size + 1) if math.ceil(size / count) <= largest]
    asked = []

    def fits(piece):
        asked.append(piece)
        return piece <= largest

    assert ladder.fewest_pieces(size, size, fits, guess) == min(fitting, default=None)
    assert len(asked) <= 2 * math.log2(size) + 2


@given(sizes, sizes)
def test_halving_finds_a_size_that_fits_in_logarithmic_time(size, largest):
    failures = []
    while (piece := ladder.piece_size(size, ladder.avoiding(failures, size, 8, 1, size))) > largest:
        failures.append(Failure(piece, 8, available=100))

    assert len(failures) <= math.ceil(math.log2(size))
    assert piece >= min(size, largest) / 3


@given(sizes, sizes, sizes, sizes, st.sampled_from([1, 2]))
def test_a_failure_rules_out_only_what_costs_as_much(samples, length, other, other_length, power):
    if Failure(samples, length, 0).rules_out(other, other_length):
        assert other * other_length**power >= samples * length**power * (1 - 1e-9)
    else:
        assert other < samples or other_length < length


def test_failures_are_forgotten_once_memory_has_eased():
    failures = [Failure(32, 8, available=100), Failure(64, 8, available=1000)]

    assert ladder.still_relevant(failures, 110) == failures
    assert ladder.still_relevant(failures, 900) == failures[1:]


@given(sizes, sizes, sizes, sizes, st.integers(1, 10**7))
def test_the_stock_step_is_never_ruled_out_when_it_would_fit(
    size, piece, sample, safety, available
):
    assume(piece <= size)
    piece_fails, stock_fits = piece * sample + safety > available, size * sample <= available
    if piece_fails and stock_fits:
        assert ladder.stock_may_fit(size, piece, available, safety)


def test_the_stock_step_is_ruled_out_when_activations_are_the_trouble():
    assert not ladder.stock_may_fit(size=32, piece=1, available=1000, safety_bytes=100)


@given(sizes, sizes, sizes)
def test_shrinking_meets_the_budget(fixed, room, excess):
    need, budget = fixed + room + excess, fixed + room
    factor = ladder.shrink_factor(need, fixed, budget)

    assert 0 < factor < 1
    assert fixed + (need - fixed) * factor**2 <= budget + 1e-6
