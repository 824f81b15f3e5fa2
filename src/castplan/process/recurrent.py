"""cuDNN wants an RNN's weights in one block of memory. Otherwise it warns, and copies them there on every call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from castplan.process._compat import autocast_disabled, flatten_for_cudnn

MODES = {"aten::lstm": "LSTM", "aten::gru": "GRU", "aten::rnn_tanh": "RNN_TANH", "aten::rnn_relu": "RNN_RELU"}
_ARGUMENTS = 9  # An RNN op takes this many, whether its sequences are padded or packed.
# torch gives cuDNN a bfloat16 RNN only from this version of it and this generation of GPU.
_BFLOAT16_CUDNN, _BFLOAT16_GPU = 91300, (8, 0)


def layout_of(
    name: str, weights: Sequence[torch.Tensor], layers: int, batch_first: bool, bidirectional: bool
) -> tuple[Any, ...]:
    """The sizes that this op's module would give cuDNN."""
    mode = MODES[name]
    hidden = len(weights[0]) // {"LSTM": 4, "GRU": 3}.get(mode, 1)
    projected = weights[1].shape[1] if weights[1].shape[1] != hidden else 0
    weights_per_layer = len(weights) // (layers * (1 + bidirectional))
    return weights_per_layer, weights[0].shape[1], mode, hidden, projected, layers, batch_first, bidirectional


def flatten(weights: list[torch.Tensor], layout: tuple[Any, ...]) -> None:
    """Makes each weight a view of one block, unless they are so already or cuDNN will not read them."""
    if not all(weight.is_cuda and weight.dtype == weights[0].dtype for weight in weights):
        return
    is_flat = len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    are_distinct = len({weight.data_ptr() for weight in weights}) == len(weights)
    if are_distinct and not is_flat and _goes_to_cudnn(weights[0]):
        flatten_for_cudnn(weights, *layout)


def _goes_to_cudnn(weight: torch.Tensor) -> bool:
    cudnn = torch.backends.cudnn
    if weight.dtype != torch.bfloat16:
        return cudnn.is_acceptable(weight)
    is_new_enough = (cudnn.version() or 0) >= _BFLOAT16_CUDNN and not torch.version.hip
    return cudnn.enabled and is_new_enough and torch.cuda.get_device_capability(weight.device) >= _BFLOAT16_GPU


def flattened_arguments(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of any op. Those of an RNN on a GPU come back with their weights in one block."""
    if name not in MODES or len(args) != _ARGUMENTS or not args[0].is_cuda:
        return args
    is_packed = isinstance(args[3], list | tuple)
    position = 3 if is_packed else 2
    given, _, layers, _, _, bidirectional = args[position : position + 6]
    # Flattening moves a tensor, so it gets an alias of each one, except where a gradient must flow back.
    weights = [weight if weight.requires_grad else weight.data for weight in given]
    flatten(weights, layout_of(name, weights, layers, not is_packed and args[-1], bidirectional))
    return (*args[:position], weights, *args[position + 1 :])


def with_weights_in_one_block(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For an op whose operands have just been cast one by one. Only an RNN's function is changed."""
    if name not in MODES or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        with autocast_disabled():  # torch's autocast turns cuDNN's RNNs into float16, even in a bfloat16 region.
            return function(*flattened_arguments(name, args), **kwargs)

    return run
