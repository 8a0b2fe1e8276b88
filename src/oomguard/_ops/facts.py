"""What is known about a tensor before the step runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oomguard._ir.program import Node, Program, Shape, Value
from oomguard._types import Array

LARGEST_VALUE = 64
"""A tensor with more elements than this is data, not a shape, and its value is not followed."""


class Fact(NamedTuple):
    """A tensor's shape; its value if it is small; what it holds if it is a list or an optional."""

    shape: Shape
    value: "Array | None" = None
    element: "Fact | None" = None
    length: int | None = None

    @property
    def known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def elements(self) -> int:
        """The number of elements, counting an unknown dimension as 1."""
        return math.prod(1 if size is None else size for size in self.shape or ())


UNKNOWN = Fact(None)


@dataclass
class Sized:
    """A program with its shapes. `inner` has the bodies that a node may run, and how often."""

    program: Program
    facts: dict[Value, Fact]
    inner: dict[Node, tuple[list["Sized"], int]] = field(default_factory=dict)
    tf1_iterations: dict[bytes | None, int] = field(default_factory=dict)

    @property
    def results(self) -> list[Fact]:
        return [self.facts[tensor] for tensor in self.program.outputs]


Input = Sequence[int] | Fact
"""A full shape or, for an input that holds sizes, its value too."""


def as_fact(given: Input) -> Fact:
    return given if isinstance(given, Fact) else Fact(tuple(map(int, given)))


def as_held(value: Value) -> Fact:
    """Returns a value's traced shape or, for a handle, its variable's, so that it can be cut."""
    return Fact((value.held or value).traced_shape)


def of_value(value: "Array | np.generic | int") -> Fact:
    return Fact(np.shape(value), np.asarray(value))


def described(shape: Fact) -> Fact:
    """Returns the tensor that a shape operand describes."""
    if shape.value is None or shape.value.ndim == 0:
        return UNKNOWN
    return Fact(tuple(None if size < 0 else size for size in shape.value.tolist()))


def element_of(container: Fact, shape: Fact = UNKNOWN) -> Fact:
    """Returns what a list or an optional holds, going by its `shape` operand if need be."""
    held, declared = container.element or UNKNOWN, described(shape)
    return declared if declared.known and not held.known else held


def of_count(count: int | None) -> Fact:
    return UNKNOWN if count is None else of_value(np.int32(count))


def either(facts: Sequence[Fact]) -> Fact:
    """Returns what to assume of a tensor that could be any of `facts`: the largest."""
    chosen = max(facts, key=lambda fact: (fact.known, fact.elements, element_of(fact).known))
    agreed = all(np.array_equal(np.asarray(it.value), np.asarray(chosen.value)) for it in facts)
    return chosen if agreed else chosen._replace(value=None)
