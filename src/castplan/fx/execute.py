"""Runs a graph node by node, for observation and for trials."""

from contextlib import nullcontext
from typing import Any

from torch import fx, nn

from castplan.contracts.references import WrongReferenceError, checking_references
from castplan.core.graph import plain_name
from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.fx.describe import Index
from castplan.ops.aten import kind_of
from castplan.ops.casting import EMULATED, emulated
from castplan.process.recurrent import with_weights_in_one_block
from castplan.programs.program import Call, OpFailure, Probe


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
        kind = kind_of(name)
        try:
            if self._emulate and kind in EMULATED:
                return emulated(function, args, kwargs)
            with checking_references() if node in self._index.ops and kind is Kind.UNKNOWN else nullcontext():
                result = with_weights_in_one_block(name, function)(*args, **kwargs)
        except (OpFailure, WrongReferenceError):
            raise
        except Exception as error:  # It may be any operator, the user's own too.
            raise OpFailure(error, node.meta.get(nodes.OP), nodes.source_of(node)) from error
        if kind is Kind.FILL and "empty" in plain_name(name):
            result.zero_()  # Whatever was in that memory must not reach the plan.
        if self._probe:
            ops = [self._index.ops[node]] if node in self._index.ops else self._index.joins.get(node, {}).values()
            for op in ops:
                self._probe.on_op(op, Call(function, args, kwargs, result))
        return result
