"""Writing a program as text, one node to a line."""

from collections.abc import Iterator, Sequence

from oomguard._ir.program import Program, Space, Value


def as_text(program: Program) -> str:
    """Returns the program with its values numbered, and each body indented under its node."""
    return "\n".join(_lines(program, {}))


def _lines(program: Program, numbers: dict[Value, int]) -> Iterator[str]:
    def names(values: Sequence[Value]) -> str:
        return ", ".join(f"%{numbers.get(value, '?')}" for value in values)

    def defined(values: Sequence[Value]) -> str:
        for value in values:
            numbers[value] = len(numbers)
        return ", ".join(f"{names([value])}: {_type(value)}" for value in values)

    yield f"{'compiled ' * program.compiled}program({defined(program.inputs)}):"
    for node in program.nodes:
        results = f"{defined(node.outputs)} = " if node.outputs else ""
        yield f"  {results}{node.op}({names(node.inputs)})"
        for body in node.bodies:
            yield from (f"    {line}" for line in _lines(body, numbers))
    yield f"  return {names(program.outputs)}".rstrip()


def _type(value: Value) -> str:
    held = value.held or value
    lengths = ("?" if size is None else str(size) for size in held.traced_shape or ())
    shape = "*" if held.traced_shape is None else ",".join(lengths)
    return f"{'&' * bool(value.held)}{held.dtype}[{shape}]{'@host' * (value.space is Space.HOST)}"
