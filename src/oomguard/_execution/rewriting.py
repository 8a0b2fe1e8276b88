"""Telling an error in a rewritten step from an error in the step itself."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from oomguard._diagnosis.classify import is_out_of_memory, may_hide_out_of_memory
from oomguard._planning.plan import Rewrite

# What TensorFlow raises for a graph whose shapes, types or devices do not go together.
_OF_A_BAD_GRAPH = (
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.UnimplementedError,
)


class RewriteError(Exception):
    """A rewritten step raised `cause`, and its variables are as they were."""

    def __init__(self, rewrite: Rewrite, cause: Exception) -> None:
        super().__init__(rewrite, cause)
        self.rewrite, self.cause = rewrite, cause

    @property
    def may_be_the_steps(self) -> bool:
        """Whether the step as written might raise it too, for a label that is out of range, say."""
        return isinstance(self.cause, tf.errors.OpError)


class StalePlanError(Exception):
    """The analysis behind a plan has proved wrong, and is corrected. Nothing else has changed."""


@contextmanager
def rewriting(rewrite: Rewrite) -> Iterator[None]:
    """Raises `RewriteError` for each error in the block that another plan might avoid."""
    try:
        yield
    except (RewriteError, StalePlanError):
        raise
    except Exception as error:
        is_about_memory = is_out_of_memory(error) or may_hide_out_of_memory(error)
        if is_about_memory or _is_the_steps(error):
            raise
        raise RewriteError(rewrite, error) from error


def _is_the_steps(error: Exception) -> bool:
    is_raised_by_it = re.search("assertion failed|Traceback .most recent call last", str(error))
    is_suspect = isinstance(error, _OF_A_BAD_GRAPH) and not is_raised_by_it
    return isinstance(error, tf.errors.OpError) and not is_suspect
