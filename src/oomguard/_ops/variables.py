"""Operations on variables. A handle has axes only where its fact gives it the variable's shape."""

from collections.abc import Iterable

from oomguard._ir.program import Node
from oomguard._ops.factors import Call, Factor
from oomguard._ops.facts import Fact
from oomguard._ops.rule import Fusion, OpRule, Storage, each, instant
from oomguard._ops.sizes import shapes_of

_OPTIMIZERS = "Adadelta AdagradV2 CenteredRMSProp Ftrl FtrlV2 KerasMomentum Momentum RMSProp"


def _element_by_element(call: Call) -> Iterable[Factor]:
    """Returns the factors of a read, a write or a fused update. Its other operands are scalars."""
    labels = [call.axes(0) if call.axes(slot) else [] for slot in range(len(call.tensors))]
    return call.factors(labels[: call.result], labels[call.result :])


def _row_by_index(call: Call) -> Iterable[Factor]:
    """Returns the rows of a sparse write's variables, if each index has a row of values."""
    handles = [slot for slot, it in enumerate(call.node.inputs) if it.is_resource]
    indices = next(slot for slot, it in enumerate(call.node.inputs) if it.dtype.is_integer)
    is_plain = call.axes(0) and len(call.axes(indices)) == 1
    return [Factor(dict.fromkeys(handles, 0), lookup=indices)] if is_plain else []


def _held(node: Node, handle: Fact) -> Fact:
    held = node.inputs[0].held
    return Fact(handle.shape or (held.traced_shape if held else None))


_WRITE = OpRule(factors=_element_by_element)
_READ = OpRule(storage=Storage.VARIABLE, cost=instant)

RULES = {
    **each("AssignAddVariableOp AssignSubVariableOp", _WRITE.but(fusion=Fusion.STORED)),
    **each("Variable VariableV2", _READ),
    **each("ResourceApplyAdaMax ResourceApplyAdam ResourceApplyAdamWithAmsgrad", _WRITE),
    **each("AssignVariableOp ResourceApplyGradientDescent", _WRITE),
    **{f"ResourceApply{name}": _WRITE for name in _OPTIMIZERS.split()},
    **{f"ResourceSparseApply{it}": OpRule(factors=_row_by_index) for it in _OPTIMIZERS.split()},
    **each(
        "ResourceScatterAdd ResourceScatterMax ResourceScatterSub ResourceScatterUpdate",
        OpRule(factors=_row_by_index),
    ),
    "ReadVariableOp": _READ.but(
        shape=lambda node, handle: [Fact(handle.shape or node.outputs[0].traced_shape)],
        factors=_element_by_element,
    ),
    "VariableShape": OpRule(
        shape=lambda node, handle: shapes_of(node, _held(node, handle)), cost=instant
    ),
}
