"""Translates ONNX's ops and their schemas into the neutral terms that the rules read."""

from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from castplan.core.graph import Trait
from castplan.core.rules import Kind, Role, Tier

# fmt: off
OP_TYPES = {
    Kind.MATMUL: "MatMul Gemm Einsum",
    Kind.CONVOLUTION: "Conv ConvTranspose",
    Kind.ATTENTION: "Attention",
    Kind.RECURRENT: "LSTM GRU RNN",
    Kind.MOVEMENT: "Concat Pad Tile Gather GatherElements GatherND ScatterElements ScatterND Scatter Where Trilu "
        "Compress DepthToSpace SpaceToDepth ReverseSequence CenterCropPad TensorScatter",
    Kind.ARITHMETIC: "Add Sub Mul Div Neg Abs Max Min Clip ReduceMax ReduceMin MaxPool GlobalMaxPool Sum "
        "RotaryEmbedding",
    Kind.ACTIVATION: "Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish Swish Sigmoid Tanh Erf HardSigmoid HardSwish "
        "Softsign ThresholdedRelu",
    Kind.BATCH_NORM: "BatchNormalization",
    Kind.FUSED_NORM: "LayerNormalization",
    Kind.SUM: "ReduceSum ReduceMean ReduceProd Mean CumSum CumProd AveragePool GlobalAveragePool Col2Im",
    Kind.EXPONENTIAL: "Exp Log Pow Sqrt Reciprocal Softplus Sinh Cosh ReduceLogSum ReduceLogSumExp",
    Kind.SOFTMAX: "Softmax LogSoftmax",
    Kind.NORM: "InstanceNormalization GroupNormalization RMSNormalization LpNormalization LRN LpPool GlobalLpPool "
        "MeanVarianceNormalization ReduceL1 ReduceL2 ReduceSumSquare",
    Kind.LOSS: "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    Kind.ANGLE: "Sin Cos Tan Asin Acos Atan",
    Kind.SAMPLING: "GridSample AffineGrid RoiAlign Resize Upsample DeformConv",
    Kind.DECISION: "Round Floor Ceil Sign Mod TopK Hardmax",
    Kind.NO_KERNEL: "DFT STFT Det",
    Kind.CONVERSION: "Cast CastLike BitCast ConstantOfShape EyeLike Range OneHot RandomNormal RandomNormalLike "
        "RandomUniform RandomUniformLike Bernoulli Dropout QuantizeLinear DequantizeLinear DynamicQuantizeLinear",
    Kind.BOUNDARY: "If Loop Scan SequenceMap SequenceConstruct SequenceInsert SequenceAt SplitToSequence "
        "ConcatFromSequence Optional OptionalGetElement",
}
_TRAITS = {
    Trait.LINEAR: "Add Sub Mul Sum",
    Trait.GUARDS: "Add Clip Max",
    Trait.POWER: "Sqrt Reciprocal Pow",
    Trait.SCALES: "Mul",
    Trait.BOUNDS: "Sigmoid Tanh Erf HardSigmoid Log",
    Trait.ROUNDS: "Round Floor Ceil Cast",
}
# fmt: on
VIEWS = frozenset("Reshape Transpose Squeeze Unsqueeze Flatten Identity Slice Expand Split".split())
SIZE_QUERIES = ("Shape", "Size")
_KINDS = {name: kind for kind, names in OP_TYPES.items() for name in names.split()}
_BIASES = ("B", "C", "initial_h", "initial_c", "P")
_COORDINATES = ("grid", "theta", "rois", "offset")


class Signature(NamedTuple):
    """What a node's schema says. An input in any role but a statistic's takes the op's own dtype."""

    kind: Kind
    arguments: list[str]
    roles: list[Role]
    outputs_in_dtype: list[bool]


def name_of(node: ir.Node) -> str:
    return f"{node.domain or 'onnx'}::{node.op_type}"


def traits_of(node: ir.Node) -> Trait:
    traits = Trait.NONE if node.domain == "" else Trait.CUSTOM
    for trait, names in _TRAITS.items():
        if node.domain == "" and node.op_type in names.split():
            traits |= trait
    return traits


def has_schema(node: ir.Node, opset: int) -> bool:
    return onnx.defs.has(node.op_type, opset, node.domain)


def signature_of(node: ir.Node, opset: int) -> Signature:
    return _signature(node.domain, node.op_type, opset, len(node.inputs), len(node.outputs))


@cache
def _signature(domain: str, op_type: str, opset: int, inputs: int, outputs: int) -> Signature:
    kind = _KINDS.get(op_type, Kind.UNKNOWN) if domain == "" else Kind.UNKNOWN
    if not onnx.defs.has(op_type, opset, domain) or kind is Kind.BOUNDARY:
        kind = kind if kind is Kind.BOUNDARY else Kind.UNKNOWN
        return Signature(kind, [f"input {n}" for n in range(inputs)], [Role.DATA] * inputs, [True] * outputs)
    schema = onnx.defs.get_schema(op_type, opset, domain)
    # A schema's last parameter may stand for any number of inputs or outputs.
    takes, gives = (
        [formals[min(n, len(formals) - 1)] for n in range(count)]
        for formals, count in ((schema.inputs, inputs), (schema.outputs, outputs))
    )
    may_be_low = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
    own = next((formal.type_str for formal in takes if formal.type_str in may_be_low), None)
    if own is None and kind.tier is not Tier.FIXED:
        kind = Kind.NO_KERNEL

    def role(name: str, type_name: str) -> Role:
        if kind is Kind.ATTENTION and name == "attn_mask":
            return Role.MASK
        # Attention's values have a type of their own, which kernels want to be that of its keys.
        if own is not None and type_name != own and not (kind is Kind.ATTENTION and type_name in may_be_low):
            return Role.STATISTIC
        if kind.is_heavy and name in _BIASES and (op_type, name) not in (("Gemm", "B"), ("MatMul", "B")):
            return Role.BIAS
        return Role.COORDINATES if name in _COORDINATES else Role.DATA

    arguments = [formal.name if n < len(schema.inputs) else f"{formal.name} {n}" for n, formal in enumerate(takes)]
    in_dtype = [
        formal.type_str == own or (kind is Kind.ATTENTION and formal.type_str in may_be_low) for formal in gives
    ]
    return Signature(kind, arguments, [role(formal.name, formal.type_str) for formal in takes], in_dtype)
