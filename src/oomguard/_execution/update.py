"""The one real update that follows a batch's gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oomguard._compat.tensorflow import functions
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._execution.trace import Piece


class UpdateCutShortError(Exception):
    """Memory ran out after writing had begun. The shortage is the `__cause__`."""


@contextmanager
def cut_short_on_shortage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UpdateCutShortError from error
        raise


def compile_update(piece: Piece) -> Any:
    """Returns a function of the piece's flat gradients that makes the calls it held back."""

    def update(gradients: list[Any]) -> None:
        with functions.one_variable_at_a_time():
            piece.apply(gradients)

    return piece.compile(update, piece.gradient_specs, xla=True)
