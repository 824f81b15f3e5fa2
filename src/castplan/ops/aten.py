"""Translates the names of torch's ops and their arguments into the neutral terms that the rules read."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache

from castplan.core.graph import Op, Trait, plain_name
from castplan.core.rules import Kind, Role

# Names or globs, without leading and trailing underscores. The first match wins.
# fmt: off
NAMES = {
    Kind.MATMUL: "linear addmm mm bmm matmul linalg_matmul baddbmm addbmm mv addmv einsum tensordot bilinear "
        "grouped_mm",
    Kind.CONVOLUTION: "conv[123]d convolution convolution_mode conv_transpose[123]d",
    Kind.ATTENTION: "scaled_dot_product_attention",
    Kind.RECURRENT: "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_*_cell",
    Kind.LOOKUP: "embedding embedding_bag",
    Kind.FILL: "zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
        "eye scalar_tensor",
    Kind.MOVEMENT: "cat concat concatenate stack hstack vstack clone copy lift_fresh_copy repeat repeat_interleave "
        "tile flip roll pad constant_pad_nd reflection_pad?d replication_pad?d index index_select gather "
        "take_along_dim masked_select index_put index_copy index_fill scatter masked_scatter masked_fill "
        "slice_scatter select_scatter fill zero where tril triu pixel_shuffle pixel_unshuffle channel_shuffle "
        "im2col upsample_nearest* cond If",
    Kind.ARITHMETIC: "add sub rsub mul div neg abs addcmul lerp maximum minimum max min amax amin clamp clamp_min "
        "clamp_max clip max_pool?d max_pool?d_with_indices adaptive_max_pool?d",
    Kind.ACTIVATION: "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu sigmoid tanh erf hardtanh hardswish "
        "hardsigmoid threshold",
    Kind.BATCH_NORM: "batch_norm native_batch_norm_legit_no_training",
    Kind.FUSED_NORM: "layer_norm group_norm",
    Kind.SUM: "sum nansum mean nanmean prod cumsum cumprod dot trace avg_pool?d adaptive_avg_pool?d index_add "
        "scatter_add scatter_reduce index_reduce col2im",
    Kind.LOOP: "while_loop Loop",
    Kind.EXPONENTIAL: "exp exp2 expm1 log log2 log10 log1p logit logsumexp logcumsumexp logaddexp softplus log_sigmoid "
        "xlogy sinh cosh pow square sqrt rsqrt reciprocal",
    Kind.DIVISION: "addcdiv",
    Kind.SOFTMAX: "softmax log_softmax safe_softmax",
    Kind.NORM: "native_layer_norm native_group_norm instance_norm rms_norm fused_rms_norm weight_norm norm linalg_norm "
        "linalg_vector_norm var std var_mean std_mean cosine_similarity pairwise_distance",
    Kind.LOSS: "*_loss nll_loss* binary_cross_entropy* kl_div",
    Kind.ANGLE: "sin cos tan asin acos atan atan2",
    Kind.SAMPLING: "grid_sampler* affine_grid_generator upsample_*linear* upsample_bicubic*",
    Kind.DECISION: "round floor ceil trunc frac sign remainder fmod floor_divide sort topk",
    Kind.NO_KERNEL: "fft_* stft istft linalg_* cdist pdist inverse cholesky* det logdet quantile polar complex",
    Kind.CONVERSION: "to to_copy view view_as_complex view_as_real arange linspace logspace rand* normal uniform item "
        "local_scalar_dense",
    Kind.CONTAINER: "List* Tuple* Dict* GetAttr SetAttr unchecked_cast getitem set_item append insert pop",
    Kind.UNKNOWN: "",
}
# fmt: on
_TRAITS = {
    Trait.LINEAR: "add sub rsub mul".split(),
    Trait.GUARDS: "add clamp clamp_min clip".split(),
    Trait.POWER: "sqrt rsqrt reciprocal pow".split(),
    Trait.SCALES: ["mul"],
    Trait.BOUNDS: "sigmoid tanh erf hardtanh hardsigmoid relu6 log log1p log2 log10".split(),
    Trait.ROUNDS: "round floor ceil trunc floor_divide to to_copy".split(),
}
# While it is traced, transformers calls an operator of its own in place of torch's, whose fake kernel takes no FP32.
_STAND_INS = {"transformers::grouped_mm_fallback": "aten::_grouped_mm"}


def real_name(name: str) -> str:
    """The name of the op that the Python model calls where a graph has this one."""
    return _STAND_INS.get(name, name)


def is_custom(name: str) -> bool:
    return "::" in plain_name(name)


@cache
def kind_of(name: str) -> Kind:
    name = real_name(name)
    short = plain_name(name)
    matching = (kind for kind, names in NAMES.items() if any(fnmatchcase(short, pattern) for pattern in names.split()))
    return Kind.UNKNOWN if is_custom(name) else next(matching, Kind.UNKNOWN)


@cache
def role_of(name: str, argument: str | int) -> Role:
    """`argument` is its name in the op's schema. For a heavy op it may also be its position."""
    kind = kind_of(name)
    if kind is Kind.BATCH_NORM and argument != "input":
        return Role.STATISTIC
    if kind is Kind.ATTENTION and argument in ("attn_mask", 3):
        return Role.MASK
    is_addend = argument in ("self", 0) and "add" in name
    is_third_of_layer = argument == 2 and (kind is Kind.CONVOLUTION or name == "aten::linear")
    if kind.is_heavy and (argument in ("bias", "hx") or is_addend or is_third_of_layer):
        return Role.BIAS
    return Role.COORDINATES if argument in ("grid", "theta") else Role.DATA


def classified(op: Op) -> Op:
    """The op with the kind, the traits and the operands' roles that follow from its names and its contract."""
    name, short = op.key.name, plain_name(op.key.name)
    kind, traits = kind_of(name), op.traits
    for trait, names in _TRAITS.items():
        traits |= trait if short in names else Trait.NONE
    if not name.startswith("aten::"):
        traits |= Trait.CUSTOM if is_custom(name) else Trait.STRUCTURAL
    if is_custom(name) and op.contract and op.contract.accepts_low:
        kind = Kind.CONTRACT
    if short == "div" and any(operand.argument == "other" for operand in op.operands):
        kind = Kind.DIVISION
    if short == "div" and Trait.PROMOTES_INTEGERS in traits:  # A sum that is divided by a count is a mean.
        traits |= Trait.BOUNDS
    in_fp32 = op.contract.fp32_arguments if op.contract else ()
    operands = (
        operand._replace(role=Role.STATISTIC if operand.argument in in_fp32 else role_of(name, operand.argument))
        for operand in op.operands
    )
    return replace(op, kind=kind, traits=traits, operands=tuple(operands))
