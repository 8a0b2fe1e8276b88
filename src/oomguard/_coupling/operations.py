"""Families of TensorFlow operations, by how they treat their operands' axes and their state."""

from oomguard._footprint import kernels


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = kernels.ELEMENTWISE | names("""
    Acos Acosh Angle ApproximateEqual Asin Asinh AsString Atan Atan2 Atanh BesselI0e BesselI1e
    Betainc Bucketize CheckNumerics Complex ComplexAbs Conj Cosh Digamma EnsureShape Erfinv
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Identity Igamma Igammac Imag Inv InvGrad
    Invert LeftShift Lgamma Mod Ndtri NextAfter OptionalFromValue OptionalGetValue Polygamma
    PopulationCount PreventGradient Real RightShift Rint Sinh Snapshot StaticRegexFullMatch
    StaticRegexReplace StopGradient StringJoin StringLength StringLower StringStrip
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper
    Tan TruncateDiv TruncateMod Xlog1py Zeta
""")

# These treat each index of the first axis on its own. There is a letter for each operand: `r` has
# those rows, `s` is a shape that counts them, and `-` is needed whole, as are any further ones.
ROW_BY_ROW = {
    "r": names("""
        AdjustHue AdjustSaturation AvgPool AvgPool3D BatchToSpaceND Conv2D Conv3D DepthToSpace
        DepthwiseConv2dNative Dilation2D ExtractImagePatches ExtractVolumePatches LRN MaxPool
        MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate SpaceToBatchND SpaceToDepth
    """),
    "rr": names("""
        ImageProjectiveTransformV3 InTopKV2 ResizeBicubicGrad ResizeBilinearGrad
        ScaleAndTranslateGrad SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    """),
    "rrr": names("LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradV2"),
    "sr": names("AvgPool3DGrad AvgPoolGrad"),
    "s-r": names("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"),
}
FILTER_GRADIENTS = names("""
    Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter
""")
# Each key is the number of trailing axes of the first operand that the operations work on.
ON_LAST_AXES = {
    1: names("""
        DenseBincount FFT HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV Softmax TopKV2
    """),
    2: names("""
        Cholesky FFT2D IFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
        MatrixDiagPartV3 MatrixInverse Qr SelfAdjointEigV2
    """),
    3: names("AdjustContrastv2"),
}

STATEFUL_DRAWS = names("RandomStandardNormal RandomUniform TruncatedNormal")
DRAWS = STATEFUL_DRAWS | names("""
    StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformInt
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
    StatelessTruncatedNormalV2
""")

# The operands in which an operation is linear, so that it can be applied to partial sums.
LINEAR = {
    **dict.fromkeys(names("Add AddN AddV2 Pack Sub"), slice(None)),
    **dict.fromkeys(names("Cast Identity Neg Pad Reshape Squeeze Sum Transpose"), slice(1)),
    "ConcatV2": slice(-1),
    "StridedSliceGrad": slice(4, None),
}

SHAPE_READERS = names("Rank Shape ShapeN Size TensorListElementShape TensorListLength")

# TensorFlow cannot infer how many rows these return. One for each sample is assumed, and checked on
# every batch.
GUESSED = names("""
    EagerPyFunc PyFunc PyFuncStateless RaggedTensorToTensor SegmentMean SegmentSum
    SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum SparseTensorDenseMatMul SparseToDense
""")
