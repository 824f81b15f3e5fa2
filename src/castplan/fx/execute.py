"""Runs a graph node by node, for observation and for trials."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx, nn

from castplan.contracts.references import WrongReferenceError, checking_references
from castplan.fx import nodes
from castplan.fx.describe import Index
from castplan.planning.rules import ATTENTION, CONVOLUTION, FILL, MATMUL, UNKNOWN, plain_name, rule_named_by
from castplan.torchlib._compat import pytree
from castplan.torchlib.program import Call, OpFailure, Probe

_LOW = (torch.float16, torch.bfloat16)
_PIECE = 1 << 22  # elements


class Executor(fx.Interpreter):
    def __init__(self, graph: fx.Graph, index: Index | None = None, probe: Probe | None = None, emulate: bool = False):
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False
        self._index, self._probe, self._emulate = index or Index(), probe, emulate

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            result = self._attribute(node.meta[nodes.ATTRIBUTE])
        elif node.op == "call_function":
            result = self._call(node)
        else:
            result = super().run_node(node)
        if self._probe and (value := self._index.values.get(node, node.meta.get(nodes.VALUE))) is not None:
            self._probe.on_value(value, result)
        return result

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, fx.Graph):
            return lambda *inputs: Executor(value, self._index, self._probe, self._emulate).run(*inputs)
        return value

    def _call(self, node: fx.Node) -> Any:
        function: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = nodes.name_of(node)
        rule = rule_named_by(name)
        try:
            # Not RNNs: they round their state at every step, so only the real kernel shows their error.
            if self._emulate and rule in (MATMUL, CONVOLUTION, ATTENTION):
                return _emulated(function, args, kwargs)
            with checking_references() if node in self._index.ops and rule is UNKNOWN else nullcontext():
                result = function(*args, **kwargs)
        except (OpFailure, WrongReferenceError):
            raise
        except Exception as error:
            raise OpFailure(error, node.meta.get(nodes.OP), nodes.source_of(node)) from error
        if rule is FILL and "empty" in plain_name(name):
            result.zero_()  # whatever was in that memory must not reach the plan
        if self._probe:
            ops = [self._index.ops[node]] if node in self._index.ops else self._index.joins.get(node, {}).values()
            for op in ops:
                self._probe.on_op(op, Call(function, args, kwargs, result))
        return result


def _emulated(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """What a low kernel that sums in FP32 gives, at the speed of the FP32 kernel."""
    low = [leaf.dtype for leaf in pytree.tree_leaves((args, kwargs)) if getattr(leaf, "dtype", None) in _LOW]
    if not low:
        return function(*args, **kwargs)
    if function is torch.ops.aten.linear.default and args[1].dim() == 2 and args[1].numel() > _PIECE and not kwargs:
        # An output layer can be half of a model, and its FP32 copy would double the memory that converting takes.
        x, *parameters = (each for each in args if each is not None)
        pieces = zip(*(each.split(max(_PIECE // x.shape[-1], 1)) for each in parameters), strict=True)
        return torch.cat([function(x.float(), *(each.float() for each in piece)).to(low[0]) for piece in pieces], -1)
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in _LOW else tensor, (args, kwargs)
    )
    return function(*args, **kwargs).to(low[0])
