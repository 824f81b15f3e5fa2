"""The FLOPs of one call of a heavy op, as a graph holds it or as a dispatch mode sees its parts."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from castplan.core.graph import plain_name
from castplan.core.rules import Kind
from castplan.ops.aten import kind_of
from castplan.process._compat import pytree
from castplan.programs.program import Call


def flops_of(name: str, call: Call) -> int:
    """A light op has 0."""
    if call.flops is not None:
        return call.flops
    kind, short, args = kind_of(name), plain_name(name), call.args
    is_backward = "backward" in short
    if "scaled_dot_product" in short:  # torch has no formula for the CPU's kernel.
        query, key, value = args[1:4] if is_backward else args[:3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return (5 if is_backward else 2) * scores * (query.shape[-1] + value.shape[-1])
    if kind is Kind.RECURRENT or (name.startswith("aten::") and "rnn" in short):
        return (4 if is_backward else 2) * math.prod(args[0].shape[:-1]) * _recurrent_weights(kind, args)
    if kind is Kind.CONVOLUTION:
        is_transposed = "transpose" in short or (short == "convolution" and args[6])
        return 2 * (args[0] if is_transposed else call.result).numel() * math.prod(args[1].shape[1:])
    if kind is Kind.MATMUL:
        return _matmul_flops(short, call)
    formula = flop_registry.get(getattr(call.function, "overloadpacket", None))
    return formula(*args, **call.kwargs, out_val=call.result) if formula else 0


def _recurrent_weights(kind: Kind, args: tuple[Any, ...]) -> int:
    if kind is Kind.RECURRENT:
        # The input comes first and the state second, after the batch sizes if the sequence is packed.
        is_packed = isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
        weights: Any = args[3 if is_packed else 2 :]
    else:
        weights = args[1] if isinstance(args[1], list) else args[1:3]
    return sum(w.numel() for w in pytree.tree_leaves(weights) if isinstance(w, torch.Tensor) and w.dim() == 2)


def _matmul_flops(name: str, call: Call) -> int:
    if name == "bilinear":
        return 2 * call.result.numel() * math.prod(call.args[2].shape[1:])
    if name in ("einsum", "tensordot"):
        with FlopCounterMode(display=False) as counter:
            call.function(*call.args, **call.kwargs)
        return counter.get_total_flops()
    left = call.args[1] if "add" in name else call.args[0]
    return 2 * call.result.numel() * left.shape[-1] * (left.shape[0] if name == "addbmm" else 1)
