"""Which layer an operation belongs to, judged by the scopes in its name."""

import re
from collections.abc import Callable, Collection, Iterable


def layer_namer(operations: Iterable[str], layers: Collection[str]) -> Callable[[str], str]:
    """Returns a function from the name of one of `operations` to its layer's, or to its scope.

    Keras 3 adds a number to every scope, so there `dense_1` is the scope of the layer `dense`.

    >>> layer_namer(["net_1/dense_1/MatMul", "net_1/dense_1_2/Relu"], ["dense", "dense_1"])(
    ...     "net_1/dense_1/MatMul"
    ... )
    'dense'
    """
    scopes = {scope for name in operations for scope in name.split("/")[:-1]}
    as_named = {scope: scope for scope in scopes if scope in layers}
    numbered = {scope: it for scope in scopes if (it := re.sub(r"_\d+$", "", scope)) in layers}
    is_numbered = len(set(numbered.values())) > len(as_named)
    layer_by_scope = as_named | numbered if is_numbered else numbered | as_named

    def layer_of(operation: str) -> str:
        path = [it for it in operation.split("/")[:-1] if "PartitionedCall" not in it]
        known = (layer_by_scope[scope] for scope in reversed(path) if scope in layer_by_scope)
        return next(known, "/".join(path) or operation.rpartition("/")[2])

    return layer_of
