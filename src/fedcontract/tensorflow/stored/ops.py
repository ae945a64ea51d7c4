"""The ops in a stored graph and what each can reach, read from its message alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import Message

from fedcontract.ir.leaves import Reach
from fedcontract.tensorflow.stored import graphs

# An op is pure if it reads only its inputs and what its own run has made, and changes nothing else.
# Left out on purpose: ParseTensor can forge a handle, the Inplace ops change their input, and
# DatasetFromGraph and the Xla ops hide a program in a string. Some that are listed are pure only as
# `old_memory.py` loads them, or with the attributes that `_impure_uses` lets pass.
_PURE = """
    Case CheckNumerics CheckNumericsV2 Const EnsureShape FakeParam Identity IdentityN If NoOp Assert
    PartitionedCall Placeholder PlaceholderWithDefault PreventGradient Snapshot
    StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile StopGradient While

    Abs Acos Acosh Add AddN AddV2 All Angle Any ApproximateEqual ArgMax ArgMin Asin Asinh Atan Atan2
    Atanh BesselI0 BesselI0e BesselI1 BesselI1e Betainc Bincount BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Cross Cumprod Cumsum
    CumulativeLogsumexp DenseBincount Digamma Div DivNoNan Equal Erf Erfc Erfinv EuclideanNorm Exp
    Expm1 Floor FloorDiv FloorMod Greater GreaterEqual HistogramFixedWidth Igamma Igammac Imag Inv
    Invert IsFinite IsInf IsNan LeftShift Less LessEqual Lgamma LinSpace Log Log1p LogicalAnd
    LogicalNot LogicalOr Max Maximum Mean Min Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual
    Polygamma PopulationCount Pow Prod Range Real RealDiv Reciprocal ReciprocalGrad RightShift Rint
    Round Rsqrt RsqrtGrad SegmentMax SegmentMaxV2 SegmentMean SegmentMin SegmentMinV2 SegmentProd
    SegmentProdV2 SegmentSum SegmentSumV2 Select SelectV2 Sigmoid SigmoidGrad Sign Sin Sinh Sqrt
    SqrtGrad Square SquaredDifference Sub Sum Tan Tanh TanhGrad TruncateDiv TruncateMod
    UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Xdivy Xlog1py Xlogy
    Zeta

    BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum FFT FFT2D IFFT IFFT2D IRFFT IRFFT2D
    LogMatrixDeterminant Lu MatMul MatrixBandPart MatrixDeterminant MatrixDiagPartV3 MatrixDiagV3
    MatrixInverse MatrixSetDiagV3 MatrixSolve MatrixSolveLs MatrixTriangularSolve Qr RFFT RFFT2D
    SelfAdjointEigV2 Svd

    BatchToSpaceND Bitcast BroadcastArgs BroadcastGradientArgs BroadcastTo ConcatOffset ConcatV2
    ConjugateTranspose DepthToSpace Diag DiagPart DynamicPartition DynamicStitch ExpandDims Fill
    Gather GatherNd GatherV2 InvertPermutation ListDiff LowerBound MirrorPad MirrorPadGrad OneHot
    OnesLike Pack Pad PadV2 Rank Reshape ReverseSequence ReverseV2 Roll ScatterNd Shape ShapeN Size
    Slice SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice StridedSliceGrad
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate
    TensorStridedSliceUpdate Tile Transpose Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2
    Unpack UnravelIndex UpperBound Where ZerosLike

    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BiasAdd BiasAddGrad Conv Conv2D Conv2DBackpropFilter
    Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Elu EluGrad
    FusedBatchNormGradV3 InTopKV2 L2Loss LRN LRNGrad LeakyRelu LeakyReluGrad LogSoftmax MaxPool
    MaxPool3D MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPoolV2 NthElement Relu Relu6 Relu6Grad
    ReluGrad Selu SeluGrad Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad Softsign
    SoftsignGrad SparseSoftmaxCrossEntropyWithLogits TopKV2

    AdjustContrastv2 AdjustHue AdjustSaturation CropAndResize ExtractImagePatches HSVToRGB
    ImageProjectiveTransformV3 RGBToHSV ResizeArea ResizeBicubic ResizeBicubicGrad ResizeBilinear
    ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate
    ScaleAndTranslateGrad

    RaggedBincount RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor SparseBincount
    SparseFillEmptyRows SparseReorder SparseReshape SparseSegmentMean SparseSegmentSqrtN
    SparseSegmentSum SparseTensorDenseMatMul SparseToDense

    AsString DecodeRaw Fingerprint ReduceJoin RegexFullMatch RegexReplace StaticRegexFullMatch
    StaticRegexReplace StringFormat StringJoin StringLength StringLower StringNGrams StringSplit
    StringSplitV2 StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Substr UnicodeDecode UnicodeEncode

    Multinomial RandomGamma RandomPoissonV2 RandomShuffle RandomStandardNormal RandomUniform
    RandomUniformInt StatelessMultinomial StatelessRandomGammaV3 StatelessRandomGetAlg
    StatelessRandomGetKeyCounter StatelessRandomNormal StatelessRandomNormalV2
    StatelessRandomPoisson StatelessRandomUniform StatelessRandomUniformFullIntV2
    StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessShuffle
    StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal

    AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceGather
    ResourceGatherNd ResourceScatterAdd ResourceScatterNdAdd ResourceScatterNdSub
    ResourceScatterNdUpdate ResourceScatterSub ResourceScatterUpdate ResourceStridedSliceAssign
    VarHandleOp VarIsInitializedOp VariableShape

    AnonymousHashTable AnonymousMutableDenseHashTable AnonymousMutableHashTable
    AnonymousMutableHashTableOfTensors InitializeTableV2 LookupTableExportV2 LookupTableFindV2
    LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 LookupTableSizeV2

    EmptyTensorList OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone
    TensorListConcatV2 TensorListElementShape TensorListFromTensor TensorListGather
    TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack TensorListReserve
    TensorListResize TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem
    TensorListSplit TensorListStack

    AnonymousIteratorV3 AnonymousSeedGenerator BatchDatasetV2 ConcatenateDataset DatasetCardinality
    DatasetToSingleElement DummySeedGenerator FilterDataset FlatMapDataset InterleaveDataset
    IteratorGetNext IteratorGetNextAsOptional MakeIterator MapDataset OptionsDataset
    PaddedBatchDatasetV2 ParallelMapDatasetV2 PrefetchDataset RandomDataset RandomDatasetV2
    RangeDataset ReduceDataset RepeatDataset ScanDataset ShuffleDataset ShuffleDatasetV3 SkipDataset
    TakeDataset TakeWhileDataset TensorDataset TensorSliceDataset UnbatchDataset UniqueDataset
    WindowDataset ZipDataset
"""
_FILES = """
    CSVDataset CSVDatasetV2 CacheDataset CacheDatasetV2 CreateSummaryDbWriter
    CreateSummaryFileWriter DatasetToTFRecord FixedLengthRecordDataset FixedLengthRecordDatasetV2
    GenerateVocabRemapping ImmutableConst InitializeTableFromTextFile InitializeTableFromTextFileV2
    LoadAndRemapMatrix LoadDataset MatchingFiles MatchingFilesDataset MergeV2Checkpoints Print
    PrintV2 ReadFile ReaderReadUpToV2 ReaderReadV2 RecordInput Restore RestoreSlice RestoreV2 Save
    SaveDataset SaveDatasetV2 SaveSlices SaveV2 SnapshotDataset SnapshotDatasetV2 SqlDataset
    TFRecordDataset TFRecordDatasetV2 TextLineDataset WriteFile
"""
_NETWORK = """
    CollectiveBcastRecvV2 CollectiveBcastSendV2 CollectiveGatherV2 CollectiveReduceV2
    DataServiceDataset DataServiceDatasetV2 DataServiceDatasetV3 DataServiceDatasetV4
    DebugIdentity DebugIdentityV2 DebugIdentityV3 DebugNanCount DebugNumericSummary DistributedSave
    Recv RegisterDataset RegisterDatasetV2 RemoteCall Send
"""
_PROCESS = """
    Abort EagerPyFunc GetSessionHandle GetSessionTensor HashTableV2 IteratorFromStringHandleV2
    IteratorV2 MutableHashTableV2 PyFunc PyFuncStateless SleepDataset Timestamp VariableV2
"""
# These can leave part of an output unset: scratch space, or what follows a failure or a NaN.
_MEMORY = """
    Cholesky CudnnRNNBackpropV3 CudnnRNNV3 Empty FusedBatchNormV3 ParallelConcat
    StatelessRandomBinomial
"""
_LISTS: dict[Reach, str] = {
    "pure": _PURE,
    "files": _FILES,
    "network": _NETWORK,
    "process": _PROCESS,
    "memory": _MEMORY,
}
REACH = {op: reach for reach, names in _LISTS.items() for op in names.split()}

# No op has such a name, so a function cannot hide an op by being called the same.
_FUNCTION_NAME = re.compile(r"f\d+")
_HANDLES = {dtype.as_datatype_enum: dtype.name for dtype in (tf.resource, tf.variant)}
_FILL_MODES = (b"CONSTANT", b"NEAREST", b"REFLECT", b"WRAP")
_STORED_ATTRS = graphs.MEANINGFUL_PRIVATE_ATTRS | {"_element_shapes", "_element_types"}


def ops_in(graph: graphs.GraphDef) -> dict[str, Reach]:
    """Every op that a graph names, in any function or attribute, whether or not it would run."""
    library = graph.library
    names = {x.gradient_func for x in (*library.gradient, *library.registered_gradients)}
    found: dict[str, Reach] = {}
    for message in _messages(graph):
        match message.DESCRIPTOR.name:
            case "NodeDef":
                names.add(message.op)
                found |= _impure_uses(message) | _private_attributes(message)
            case "FunctionDef":
                found |= _private_attributes(message)
            case "AttrValue" if message.HasField("placeholder"):
                found["attribute:placeholder"] = "unknown"  # Its value would escape the checks.
            case "NameAttrList":
                names.add(message.name)
            case "TensorProto" if message.dtype in _HANDLES:
                found[f"Const:{_HANDLES[message.dtype]}"] = "process"
    defined = (function.signature.name for function in library.function)
    names -= {name for name in defined if _FUNCTION_NAME.fullmatch(name)}
    return found | {name: REACH.get(name, "unknown") for name in names}


def _impure_uses(node: graphs.NodeDef) -> dict[str, Reach]:
    """An op whose attributes make it impure, under a name that says how."""
    match node.op:
        case "VarHandleOp" if node.attr["shared_name"].s != graphs.ANONYMOUS:
            return {"VarHandleOp:shared": "process"}
        case "AsString" | "StringFormat":
            # A handle's text has an address, or the number of resources made so far.
            if not _HANDLES.keys().isdisjoint([node.attr["T"].type, *node.attr["T"].list.type]):
                return {f"{node.op}:handle": "process"}
        case "ImageProjectiveTransformV3":
            if "fill_mode" in node.attr and node.attr["fill_mode"].s not in _FILL_MODES:
                return {f"{node.op}:fill_mode": "memory"}
    return {}


def _private_attributes(owner: Any) -> dict[str, Reach]:
    """A node's private attributes. They can choose a kernel, and no traced graph keeps any."""
    # Such a kernel may also overwrite its input.
    private = {key for key in owner.attr if key.startswith("_")} - _STORED_ATTRS
    return {f"attribute:{key}": "unknown" for key in private}


def _messages(root: Message) -> Iterator[Any]:
    """A message and all those inside it. No field is named, so that none can be overlooked."""
    waiting = [root]
    while waiting:
        yield (message := waiting.pop())
        if message.DESCRIPTOR.name in ("TensorProto", "TensorShapeProto", "FullTypeDef"):
            continue
        for field, value in message.ListFields():
            if isinstance(value, Message):
                waiting.append(value)
            elif field.message_type is not None:
                members = value.values() if field.message_type.GetOptions().map_entry else value
                waiting += (member for member in members if isinstance(member, Message))
