"""The ops that only compute: none draws numbers, or fails on the values of a batch."""

# XLA gives each the same meaning. Convolutions and pooling are left out on purpose, since it runs
# them slower on a CPU.
_NAMES = """
    Const EnsureShape Identity IdentityN NoOp Placeholder PreventGradient Snapshot StopGradient

    Abs Add AddN AddV2 All Any BitwiseAnd BitwiseOr BitwiseXor Ceil ClipByValue Cos DivNoNan Equal
    Erf Erfc Exp Expm1 Floor Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Mean Minimum Mul MulNoNan Neg NotEqual Prod RealDiv
    Reciprocal ReciprocalGrad Round Rsqrt RsqrtGrad Select SelectV2 Sigmoid SigmoidGrad Sign Sin
    Sqrt SqrtGrad Square SquaredDifference Sub Sum Tanh TanhGrad

    Bitcast BroadcastGradientArgs BroadcastTo ConcatOffset ConcatV2 DynamicStitch ExpandDims Fill
    OneHot OnesLike Pack Range Rank Reshape Shape ShapeN Size Squeeze Tile Transpose Unpack
    ZerosLike

    BatchMatMulV2 BiasAdd BiasAddGrad Elu EluGrad L2Loss LeakyRelu LeakyReluGrad LogSoftmax MatMul
    Relu Relu6 Relu6Grad ReluGrad Selu SeluGrad Softmax SoftmaxCrossEntropyWithLogits Softplus
    SoftplusGrad
"""
SIMPLE_OPS = frozenset(_NAMES.split())
