"""The IR's printer and verifier, and its account of effects."""

import dataclasses

import pytest

from oomguard._ir import program as ir
from oomguard._ir.effects import has_outside_effect, order_of_effects, running_alone
from oomguard._ir.printing import as_text
from oomguard._ir.program import DType, Node, Program, Space
from oomguard._ir.verify import MalformedProgramError, verify
from oomguard._passes.stage import Group, stage
from tests.support.programs import READ, WRITE, Builder, tensor, variable


def scaling():
    add, x, weight = Builder(), tensor(None, 8), variable(8)
    y = add("Mul", x, add(READ, weight, shape=(8,)), shape=(None, 8))
    add(WRITE, weight, add("Sum", y, shape=(8,)))
    return add.program([x, weight], [y])


def test_a_program_prints_with_its_stages():
    program = scaling()

    assert as_text(stage(program, [Group(program.nodes[:2], compiled=True)])).splitlines() == [
        "program(%0: float32[?,8], %1: &float32[8]):",
        "  %2: float32[?,8] = Stage(%1, %0)",
        "    compiled program(%3: &float32[8], %4: float32[?,8]):",
        "      %5: float32[8] = ReadVariableOp(%3)",
        "      %6: float32[?,8] = Mul(%4, %5)",
        "      return %6",
        "  %7: float32[8] = Sum(%2)",
        "  AssignVariableOp(%1, %7)",
        "  return %2",
    ]


def test_nothing_can_be_changed():
    program = scaling()
    for part, name in ((program, "nodes"), (program.nodes[0], "op"), (program.inputs[0], "dtype")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, name, None)


@pytest.mark.parametrize(
    ("name", "size"),
    [("bool", 1), ("bfloat16", 2), ("complex64", 8), ("float8_e5m2", 1), ("string", 0)],
)
def test_the_size_of_an_element(name, size):
    assert DType(name).size == size


def reordered(program):
    return Program(program.nodes[::-1], program.inputs, program.outputs)


def without_the_write(program):
    return Program(program.nodes[:-1], program.inputs, program.outputs)


def reading_from_the_host(program):
    new, inputs = ir.Builder(), [value.fresh() for value in program.inputs]
    new.add("Neg", [new.move(*new.inline(program, inputs), Space.HOST)], pure=True)
    return new.program(inputs, ())


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (reordered, "not yet defined"),
        (without_the_write, "each effect should run once"),
        (reading_from_the_host, "reads a value on the host"),
    ],
)
def test_the_verifier_finds_a_fault(spoil, fault):
    verify(scaling(), scaling())
    with pytest.raises(MalformedProgramError, match=fault):
        verify(spoil(scaling()), scaling())


def test_an_unknown_operation_has_an_effect_in_program_order():
    read, multiply, total, write = scaling().nodes
    first, second = Node("first", "Unheard"), Node("second", "OfToo")
    nodes = [read, first, multiply, total, second, write]

    assert list(filter(has_outside_effect, nodes)) == [first, second]
    assert order_of_effects(nodes) == {read: [], first: [read], second: [first], write: [second]}
    waits = running_alone(nodes, {first, second})
    assert (waits[first], waits[multiply], waits[second]) == ([read], [first], [first, total])
