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
        specs: A `tf.TensorSpec` for each of the flat inputs, as far as they are declared.
    """

    target: Function
    name: str
    parameters: tuple[str, ...]
    specs: Nest = None
    by_keyword: bool = False

    def __call__(self, x: Nest) -> Nest:
        if not self.by_keyword and len(self.parameters) <= 1:
            return self.target(x)
        return self.target(**self.named(x))

    def named(self, x: Nest) -> dict[str, Nest]:
        """Returns `x` as keyword arguments."""
        if isinstance(x, dict) and x.keys() >= set(self.parameters):
            return dict(x)
        parts = x if isinstance(x, list | tuple) else [x]
        # A signature's inputs have no order that the user could know.
        is_unordered = self.by_keyword and len(self.parameters) > 1
        if isinstance(x, dict) or len(parts) != len(self.parameters) or is_unordered:
            received = f"the keys {list(x)}" if isinstance(x, dict) else f"{len(parts)} unnamed"
            raise ValueError(
                f"`{self.name}` takes the inputs {list(self.parameters)}, so `x` should be a "
                f"dictionary of those. Received: {received}"
            )
        return dict(zip(self.parameters, parts, strict=True))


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
        spread = target if len(positional) == 1 else lambda x: target(*x)
        return Forward(spread, name, ("x",), positional)

    parameters = inspect.signature(target).parameters.values()
    required = (
        it.name
        for it in parameters
        if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD
    )
    specs = getattr(target, "input_signature", None)
    if specs is None and _DEFAULT_SIGNATURE in getattr(model, "signatures", ()):
        specs = signature_of(model).structured_input_signature[1]
        specs = specs if len(specs) == 1 else None  # Their names need not be the call's.
    return Forward(target, name, tuple(required), specs)


def signature_of(model: Any) -> ConcreteFunction:
    """Returns a SavedModel's default signature, or its only one."""
    signatures = dict(getattr(model, "signatures", {}))
    if _DEFAULT_SIGNATURE not in signatures and len(signatures) != 1:
        raise ValueError(
            f"Expected a SavedModel with one signature, or with {_DEFAULT_SIGNATURE!r}. Received "
            f"one with {sorted(signatures)}. Pass one of its signatures or functions instead."
        )
    return signatures.get(_DEFAULT_SIGNATURE) or next(iter(signatures.values()))
