"""One way to call a loaded SavedModel, a signature, a `tf.function` or a Python function."""

import inspect
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from oomguard._types import ConcreteFunction, Function, Nest

_DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


@dataclass(frozen=True)
class Forward:
    """A forward pass, as a function of one `x`.

    Attributes:
        parameters: The names of the arguments that `target` requires. With several, `x` is a
            dictionary or a sequence of them.
        specs: What is declared of them, by name.
        by_keyword: Whether they have no order, as in a SavedModel's signature.
    """

    target: Function
    name: str
    parameters: tuple[str, ...]
    specs: dict[str, Nest]
    by_keyword: bool = False

    def __call__(self, x: Nest) -> Nest:
        if self.by_keyword:
            return self.target(**self.named(x))
        return self.target(*self.named(x).values()) if len(self.parameters) > 1 else self.target(x)

    def named(self, x: Nest) -> dict[str, Nest]:
        """Returns the parts of `x` by their parameters, in the order of those."""
        if isinstance(x, dict) and x.keys() == set(self.parameters):
            return {name: x[name] for name in self.parameters}
        parts = x if isinstance(x, list | tuple) else [x]
        is_unordered = self.by_keyword and len(self.parameters) > 1
        if isinstance(x, dict) or len(parts) != len(self.parameters) or is_unordered:
            received = (
                f"the keys {list(x)}" if isinstance(x, dict) else f"{len(parts)} with no name"
            )
            raise ValueError(
                f"`{self.name}` takes the inputs {list(self.parameters)}, so `x` should be a "
                f"dictionary of those. Received: {received}"
            )
        return dict(zip(self.parameters, parts, strict=True))

    @property
    def fixed_size(self) -> int | None:
        """The batch size that it was traced for, if it takes no other."""
        shapes = (getattr(spec, "shape", None) for spec in tf.nest.flatten(self.specs))
        return next((shape[0] for shape in shapes if shape and shape.rank), None)


def is_traced_or_loaded(model: object) -> bool:
    """Whether `model` is TensorFlow's kind of function, or a module or SavedModel that has some."""
    kinds = (tf.types.experimental.Callable, tf.Module)
    return isinstance(model, kinds) or hasattr(model, "signatures")


def forward_of(model: Any) -> Forward:
    """Calls `model` itself if that is possible, then its `serve`, then its default signature."""
    target = model if callable(model) else getattr(model, "serve", None) or signature_of(model)
    name = getattr(target, "__name__", type(target).__name__)
    if declared := getattr(target, "structured_input_signature", None):
        positional, named = declared
        if not positional:
            return Forward(target, "signature", tuple(sorted(named)), named, by_keyword=True)
        # Non-tensor arguments are baked into the trace, so they are left out.
        given = zip(target.function_type.parameters, positional, strict=False)
        specs = {key: it for key, it in given if isinstance(tf.nest.flatten(it)[0], tf.TypeSpec)}
        return Forward(target, "signature", tuple(specs), specs)

    required = tuple(
        it.name
        for it in inspect.signature(target).parameters.values()
        if it.default is it.empty and it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)
    )
    specs = dict(zip(required or "x", getattr(target, "input_signature", None) or (), strict=False))
    if not specs and len(required) <= 1 and _DEFAULT_SIGNATURE in getattr(model, "signatures", ()):
        named = signature_of(model).structured_input_signature[1]
        specs = named if len(named) == 1 else {}  # Several may not match the arguments' order.
    return Forward(target, name, required, specs)


def signature_of(model: Any) -> ConcreteFunction:
    """Returns a SavedModel's default signature, or its only one."""
    signatures = dict(getattr(model, "signatures", {}))
    if _DEFAULT_SIGNATURE not in signatures and len(signatures) != 1:
        raise ValueError(
            f"Expected a SavedModel with one signature, or with {_DEFAULT_SIGNATURE!r}. Received "
            f"one with {sorted(signatures)}. Pass one of its signatures or functions instead."
        )
    return signatures.get(_DEFAULT_SIGNATURE) or next(iter(signatures.values()))


def paths_in(structure: Nest) -> list[str]:
    """Returns the subscripts that lead to each leaf, such as `['logits'][0]`."""
    paths = tf.__internal__.nest.yield_flat_paths(structure)
    return ["".join(f"[{key!r}]" for key in path) for path in paths]
