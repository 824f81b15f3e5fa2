"""The FLOPs of a heavy op, from the tensors of a real call."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from castplan.planning import rules
from castplan.planning.rules import plain_name, rule_named_by
from castplan.torchlib._compat import pytree
from castplan.torchlib.program import Call


def heavy_flops(name: str, call: Call) -> int:
    """0 for a light op."""
    rule, name, args = rule_named_by(name), plain_name(name), call.args
    if rule is rules.CONVOLUTION:
        is_transposed = "transpose" in name or (name == "convolution" and args[6])
        return 2 * (args[0] if is_transposed else call.result).numel() * math.prod(args[1].shape[1:])
    if rule is rules.ATTENTION:
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if rule is rules.RECURRENT:
        # The input comes first and the state second, after the batch sizes if the sequence is packed.
        is_packed = isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
        weights = pytree.tree_leaves(args[3 if is_packed else 2 :])
        steps = math.prod(args[0].shape[:-1])
        return 2 * steps * sum(w.numel() for w in weights if isinstance(w, torch.Tensor) and w.dim() == 2)
    if rule is not rules.MATMUL:
        return 0
    if name == "bilinear":
        return 2 * call.result.numel() * math.prod(args[2].shape[1:])
    if name in ("einsum", "tensordot"):
        with FlopCounterMode(display=False) as counter:
            call.function(*args, **call.kwargs)
        return counter.get_total_flops()
    left = args[1] if "add" in name else args[0]
    return 2 * call.result.numel() * left.shape[-1] * (left.shape[0] if name == "addbmm" else 1)
