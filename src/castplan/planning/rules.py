"""The rule table: what each op's name says about its precision."""

from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache

from castplan.planning.graph import Op, Operand, Trait


class Kind(Enum):
    HEAVY = auto()  # low, unless numbers or a pin forbid it
    FREE = auto()  # whichever moves and casts fewer bytes
    SENSITIVE = auto()  # FP32, unless forced low
    FIXED = auto()  # FP32: there may be nothing else to run


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    reason: str  # why it is FP32, for the kinds that are
    ops: str  # ATen names or globs, without leading and trailing underscores


# fmt: off
MATMUL = Rule("matmul", Kind.HEAVY, "",
    "linear addmm mm bmm matmul linalg_matmul baddbmm addbmm mv addmv einsum tensordot bilinear")
CONVOLUTION = Rule("convolution", Kind.HEAVY, "", "conv[123]d convolution convolution_mode conv_transpose[123]d")
ATTENTION = Rule("attention", Kind.HEAVY, "", "scaled_dot_product_attention")
RECURRENT = Rule("recurrent", Kind.HEAVY, "", "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_*_cell")

LOOKUP = Rule("lookup", Kind.FREE, "", "embedding embedding_bag")
FILL = Rule("fill", Kind.FREE, "",
    "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "eye scalar_tensor")
MOVEMENT = Rule("movement", Kind.FREE, "",
    "cat concat concatenate stack hstack vstack clone copy lift_fresh_copy repeat repeat_interleave tile "
    "flip roll pad constant_pad_nd reflection_pad?d replication_pad?d index index_select gather "
    "take_along_dim masked_select index_put index_copy index_fill scatter masked_scatter masked_fill "
    "slice_scatter select_scatter fill zero where tril triu pixel_shuffle pixel_unshuffle channel_shuffle "
    "im2col upsample_nearest* cond If")
ARITHMETIC = Rule("arithmetic", Kind.FREE, "",
    "add sub rsub mul div neg abs addcmul lerp maximum minimum max min amax amin clamp clamp_min clamp_max "
    "clip max_pool?d max_pool?d_with_indices adaptive_max_pool?d")
ACTIVATION = Rule("activation", Kind.FREE, "",
    "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu sigmoid tanh erf hardtanh hardswish "
    "hardsigmoid threshold")
BATCH_NORM = Rule("batch-norm", Kind.FREE, "", "batch_norm native_batch_norm_legit_no_training")
FUSED_NORM = Rule("fused-norm", Kind.FREE, "", "layer_norm group_norm")  # their kernels compute in FP32 inside
CONTRACT = Rule("contract", Kind.FREE, "", "")  # a custom operator that is declared to accept low inputs

SUM = Rule("sum", Kind.SENSITIVE, "sums lose small terms and outgrow their inputs",
    "sum nansum mean nanmean prod cumsum cumprod dot trace avg_pool?d adaptive_avg_pool?d index_add "
    "scatter_add scatter_reduce index_reduce col2im")
LOOP = Rule("loop", Kind.SENSITIVE, "a loop-carried value gathers error on every trip", "while_loop Loop")
EXPONENTIAL = Rule("exponential", Kind.SENSITIVE, "exponentials, logarithms and powers need the range",
    "exp exp2 expm1 log log2 log10 log1p logit logsumexp logcumsumexp logaddexp softplus log_sigmoid xlogy "
    "sinh cosh pow square sqrt rsqrt reciprocal")
DIVISION = Rule("division", Kind.SENSITIVE, "a divisor can be tiny or huge on other data", "addcdiv")
SOFTMAX = Rule("softmax", Kind.SENSITIVE, "softmax sums exponentials", "softmax log_softmax safe_softmax")
NORM = Rule("norm", Kind.SENSITIVE, "normalisation statistics need the range and the digits",
    "native_layer_norm native_group_norm instance_norm rms_norm fused_rms_norm "
    "weight_norm norm linalg_norm linalg_vector_norm var std var_mean std_mean cosine_similarity "
    "pairwise_distance")
LOSS = Rule("loss", Kind.SENSITIVE, "losses sum many small terms",
    "*_loss nll_loss* binary_cross_entropy* kl_div")
ANGLE = Rule("angle", Kind.SENSITIVE, "angles need absolute precision", "sin cos tan asin acos atan atan2")
SAMPLING = Rule("sampling", Kind.SENSITIVE, "pixel coordinates need absolute precision",
    "grid_sampler* affine_grid_generator upsample_*linear* upsample_bicubic*")
DECISION = Rule("decision", Kind.SENSITIVE, "rounding could change a discrete result",
    "round floor ceil trunc frac sign remainder fmod floor_divide sort topk")

NO_KERNEL = Rule("no-kernel", Kind.FIXED, "has no low kernel on some devices",
    "fft_* stft istft linalg_* cdist pdist inverse cholesky* det logdet quantile polar complex")
CONVERSION = Rule("conversion", Kind.FIXED, "makes or reinterprets numbers of a stated type",
    "to to_copy view view_as_complex view_as_real arange linspace logspace rand* normal uniform item "
    "local_scalar_dense")
CONTAINER = Rule("container", Kind.FIXED, "a TorchScript list, tuple, dict or attribute holds it",
    "List* Tuple* Dict* GetAttr SetAttr unchecked_cast getitem set_item append insert pop")
UNKNOWN = Rule("unknown", Kind.FIXED, "no rule covers it, so it keeps the dtypes it had", "")

# The first match wins.
RULES = (
    MATMUL, CONVOLUTION, ATTENTION, RECURRENT,
    LOOKUP, FILL, MOVEMENT, ARITHMETIC, ACTIVATION, BATCH_NORM, FUSED_NORM,
    SUM, LOOP, EXPONENTIAL, DIVISION, SOFTMAX, NORM, LOSS, ANGLE, SAMPLING, DECISION,
    NO_KERNEL, CONVERSION, CONTAINER, UNKNOWN,
)
# fmt: on


class Role(Enum):
    DATA = auto()  # read in the op's dtype
    BIAS = auto()  # the same, but harmless if it underflows
    MASK = auto()  # the same, but saturated instead of overflowing
    STATISTIC = auto()  # read in FP32 even by a low op


def plain_name(name: str) -> str:
    """`aten::_softmax` is `softmax` and `aten::relu_` is `relu`. Other libraries keep their prefix."""
    library, _, short = name.partition("::")
    return short.strip("_") if library in ("aten", "higher_order", "prim") else name


@cache
def rule_named_by(name: str) -> Rule:
    short = plain_name(name)
    if "::" in short:
        return UNKNOWN
    return next((rule for rule in RULES if any(fnmatchcase(short, op) for op in rule.ops.split())), UNKNOWN)


def rule_for(op: Op) -> Rule:
    """The op's name decides, unless its arguments or results make it something stricter."""
    rule = rule_named_by(op.key.name)
    if is_custom(op) and op.contract and op.contract.accepts_low:
        rule = CONTRACT
    is_discrete = Trait.DISCRETE in op.traits and rule is not LOOKUP
    if rule.kind is Kind.FIXED:
        # Comparisons, argmax and casts to integers are known by their results.
        return DECISION if is_discrete and not op.results and _is_plain_function(op) else rule
    if Trait.OTHER_PRECISION in op.traits or (not op.operands and rule is not FILL):
        return CONVERSION
    if is_discrete:
        return DECISION
    if Trait.REDUCES in op.traits:
        return SUM
    if plain_name(op.key.name) == "div" and any(operand.argument == "other" for operand in op.operands):
        return DIVISION
    return rule


def is_custom(op: Op) -> bool:
    return "::" in plain_name(op.key.name)


def _is_plain_function(op: Op) -> bool:
    """Not a custom operator, and not a view of the bits."""
    return op.key.name.startswith("aten::") and not op.writes


def role_of(op: Op, operand: Operand) -> Role:
    rule = rule_named_by(op.key.name)
    if op.contract and operand.argument in op.contract.fp32_arguments:
        return Role.STATISTIC
    if rule is BATCH_NORM and operand.argument != "input":
        return Role.STATISTIC
    if rule is ATTENTION and operand.argument == "attn_mask":
        return Role.MASK
    is_addend = operand.argument == "self" and "add" in op.key.name
    if rule.kind is Kind.HEAVY and (operand.argument in ("bias", "hx") or is_addend):
        return Role.BIAS
    return Role.DATA
