"""What TensorFlow's kernels do with memory, by operation type."""

import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHEAP_ELEMENTWISE = _names("""
    Abs Add AddN AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil ClipByValue Equal Floor Greater
    GreaterEqual IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Relu Relu6 Relu6Grad ReluGrad
    Round SelectV2 SigmoidGrad Sign Square SquaredDifference Sub TanhGrad ZerosLike EluGrad
    SeluGrad RsqrtGrad ReciprocalGrad
""")
# The result has the inputs' broadcast shape.
ELEMENTWISE = CHEAP_ELEMENTWISE | _names("""
    Cos Div DivNoNan Elu Erf Erfc Exp Expm1 FloorDiv FloorMod Log Log1p Pow RealDiv Reciprocal Rsqrt
    Selu Sigmoid Sin Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Tanh Xdivy Xlogy
""")
# The first result is written over an input of the same size that nothing else needs.
IN_PLACE = (ELEMENTWISE - {"Cast"}) | _names("""
    BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 LogSoftmax MaxPoolGrad Select Softmax
    TensorScatterAdd TensorScatterUpdate
""")
# As above, for the second result: the gradient replaces the logits.
CROSS_ENTROPIES = _names("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")

# Every result is the first input under another name.
IDENTITIES = _names("""
    CheckNumerics EnsureShape Enter Exit Identity LoopCond NextIteration PlaceholderWithDefault
    PreventGradient RefEnter RefExit RefIdentity RefSwitch Snapshot StopGradient Switch
""")
# The result shares the first input's buffer.
VIEWS = IDENTITIES | _names("Bitcast ExpandDims Reshape Squeeze SqueezeAxes")
# The result is one of the tensors that the inputs are, or hold.
SELECTIONS = _names("Merge OptionalGetValue TensorListGetItem TensorListPopBack")

REDUCTIONS = _names("All Any Max Mean Min Prod Sum")
# These return their input when there is nothing to do, which shows as a result of the same size.
VIEWS_IF_SAME_SIZE = REDUCTIONS | _names("""
    BroadcastTo Pad PadV2 Slice Split SplitV StridedSlice Tile Unpack
""")

# The result is a variable, or its storage, which is counted apart from the step.
VARIABLE_READS = _names("ReadVariableOp Variable VariableV2")
# Once one of these has touched a variable, each read and each update copies all of it.
SPARSE_ACCESS = re.compile("Resource(Gather|Scatter|SparseApply)")
UPDATES = _names("AssignAddVariableOp AssignSubVariableOp")
# These need at most an input's shape.
INDEPENDENT_OF_VALUES = _names("Const OnesLike Rank Shape ShapeN Size ZerosLike")

INSTANT = VIEWS | VARIABLE_READS | _names("Const NoOp Rank Shape ShapeN Size")

MATRIX_PRODUCTS = _names("BatchMatMulV2 Einsum MatMul")
# The indices, in (*inputs, result), of the filter and of the forward result or its gradient.
CONVOLUTIONS = {
    "Conv2D": (1, 2),
    "Conv2DBackpropFilter": (3, 2),
    "Conv2DBackpropInput": (1, 2),
    "Conv3D": (1, 2),
    "Conv3DBackpropFilterV2": (3, 2),
    "Conv3DBackpropInputV2": (1, 2),
}
DEPTHWISE_CONVOLUTIONS = {
    "DepthwiseConv2dNative": (1, 2),
    "DepthwiseConv2dNativeBackpropFilter": (3, 2),
    "DepthwiseConv2dNativeBackpropInput": (1, 2),
}

# XLA computes these again in each reader instead of storing the result.
CHEAP_TO_REPEAT = CHEAP_ELEMENTWISE | _names("BiasAdd BroadcastTo Fill Select Tile")
# XLA can fuse the computation of an input into these, and so never store that input.
FUSING = ELEMENTWISE | CHEAP_TO_REPEAT | REDUCTIONS | UPDATES | _names("BiasAddGrad")

NEW_LISTS = _names("EmptyTensorList TensorListReserve")

CUDNN_RNNS = frozenset({"CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"})
"""Their results from the fourth on are a reserve space, which only their gradient can read."""
CUDNN_RNN_GRADIENTS = frozenset(name.replace("RNN", "RNNBackprop") for name in CUDNN_RNNS)
