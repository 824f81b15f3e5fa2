"""Finds what rounding each value would add to the error, from one forward pass and a few backward ones.

Roundings are small and independent, so their effects add as squares. A backward pass from a random direction of the
outputs gives the effect of every value at once. The method is that of arXiv 2505.13060.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch

from castplan.base.log import caught
from castplan.core.graph import Graph, Origin
from castplan.core.precisions import LOW_FORMATS
from castplan.core.rules import Kind
from castplan.inputs.episodes import in_parts
from castplan.metrics.directions import directions_for
from castplan.metrics.outputs import Metric
from castplan.ops.layers import Layer, as_rows, layer_in
from castplan.programs.program import Call, Differentiable, Inputs, OpFailure, Probe
from castplan.search.integers import Influence, in_proportion
from castplan.search.observe import Observed
from castplan.search.sites import Rounding, Sensitivity
from castplan.weights.channels import evenly

_DIRECTIONS = 4  # Each value's effect is then known to about a third, and their sum far better.
_MOST_ELEMENTS = 1 << 28  # A backward pass keeps a batch's activations, and these come to a gigabyte.
_ROWS_KEPT = 64
_ELEMENTS_ROUNDED = 4096  # So many show how well a format holds a tensor.


def sensitivity_of(observed: Observed, metric: Metric, batch: int, with_layers: bool) -> Sensitivity | None:
    """Gives None if gradients cannot tell how much each rounding matters."""
    program, facts = observed.program, observed.facts
    # One batch has the gradients of one entry alone. Over several calls, trials tell floats' errors better.
    is_telling = len(program.entries) == 1 and (with_layers or observed.most_calls == 1)
    if not isinstance(program, Differentiable) or not is_telling:
        return None
    smallest = min(range(len(facts)), key=lambda number: facts[number].elements)
    parts = (_parts_of(observed, batch) or _parts_of(observed, smallest))[:_DIRECTIONS]
    probe, random = _Effects(program.graph, program.encodable if with_layers else ()), torch.Generator().manual_seed(0)
    try:
        with torch.enable_grad():
            for number, part in enumerate(parts):
                outputs = program.with_gradients(part, probe)
                for _ in range(number, _DIRECTIONS, len(parts)):
                    _backward(directions_for(outputs, metric, observed.scales, random))
                probe.release()
                del outputs  # It holds all the activations.
    except (RuntimeError, OpFailure):
        caught("The graph has no gradients, so trials find each op's error.")
        return None
    finally:
        probe.release()
    errors = {rounding: share * probe.squares[rounding.value] / _DIRECTIONS for rounding, share in probe.shares.items()}
    return Sensitivity(errors, probe.influences()) if 0 < sum(errors.values()) < math.inf else None


def _parts_of(observed: Observed, batch: int) -> Sequence[Inputs]:
    return in_parts(observed.batches[batch], math.ceil(max(observed.facts[batch].elements, 1) / _MOST_ELEMENTS))


def _backward(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    if not (reached := [pair for pair in pairs if pair[0].grad_fn]):
        raise RuntimeError("The metric has no gradient in any output.")
    outputs, directions = zip(*reached, strict=True)
    torch.autograd.backward(outputs, directions, retain_graph=True)


class _LayerCall:
    """Adds up the squares of the gradients of one call's result."""

    def __init__(self, layer: Layer, read: torch.Tensor) -> None:
        self.layer, self.read = layer._replace(activation=None, weight=None, bias=None), read
        self.by_row: Any = None
        self.by_output: Any = 0

    def on_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            squares = as_rows(gradient, self.layer).square().nan_to_num_(0, 0, 0)
            self.by_row = squares.sum(1) + (0 if self.by_row is None else self.by_row)
            self.by_output = squares.sum(0) + self.by_output


class _Effects(Probe):
    def __init__(self, graph: Graph, layers: Collection[int]) -> None:
        self._layers, self._calls = set(layers), defaultdict[int, list[_LayerCall]](list)
        self.squares: Counter[Any] = Counter()  # For each value, the square of what scaling its elements would do.
        self.shares: dict[Rounding, float] = {}  # The square of each rounding's relative error.
        self._graph, self._hooks = graph, list[Any]()
        self._wanted = {*graph.aliases, *(value for op in graph.ops for value in op.results)}

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        if value not in self._wanted or not (tensor.requires_grad and tensor.numel()):
            return
        numbers, graph = tensor.detach(), self._graph
        places = torch.arange(0, numbers.numel(), numbers.numel() // _ELEMENTS_ROUNDED | 1, device=numbers.device)
        some = numbers.take(places).nan_to_num(0, 0, 0).double()
        for name, low in LOW_FORMATS.items():
            fitting = some[some.abs() <= low.largest]  # The range checks answer for the others.
            lost = (fitting.to(getattr(torch, name)) - fitting).square().sum()
            self.shares[Rounding(value, name)] = float((lost / fitting.square().sum()).nan_to_num(0))
        if graph.origin(value) is Origin.WEIGHT and tensor.is_leaf:
            self._hooks.append(tensor.register_post_accumulate_grad_hook(partial(self._on_weight, value)))
        else:
            kept = numbers.clone() if graph.values[value].root in graph.writers else numbers
            self._hooks.append(tensor.register_hook(partial(self._on_gradient, value, kept)))

    def on_op(self, op: int, call: Call) -> None:
        layer = layer_in(self._graph.ops[op].key.name, call) if op in self._layers else None
        if layer and call.result.requires_grad and call.result.numel():
            read = call.result if self._graph.ops[op].rule is Kind.LOOKUP else layer.activation
            self._calls[op].append(seen := _LayerCall(layer, read.detach()))
            self._hooks.append(call.result.register_hook(seen.on_gradient))

    def influences(self) -> dict[int, Influence]:
        found = {}
        for op, calls in self._calls.items():
            if reached := [call for call in calls if call.by_row is not None]:
                rows = torch.cat([as_rows(call.read, call.layer) for call in reached])
                by_row = torch.cat([call.by_row for call in reached]).cpu()
                # A filter's result has other pixels than its input.
                chosen = (
                    evenly(rows, _ROWS_KEPT) if calls[0].layer.geometry else rows[in_proportion(by_row, _ROWS_KEPT)]
                )
                found[op] = Influence(
                    chosen.cpu(), torch.stack([call.by_output for call in reached]).sum(0).cpu() / _DIRECTIONS
                )
        return found

    def release(self) -> None:
        """The hooks and the tensors refer to each other, and would otherwise wait for the next collection."""
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()

    def _on_gradient(self, value: int, numbers: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._count(value, gradient * numbers)

    def _on_weight(self, value: int, weight: torch.Tensor) -> None:
        """The gradient is dropped at once, so that only one is in memory."""
        gradient, weight.grad = weight.grad, None
        if gradient is not None:
            self._count(value, gradient.to_dense().mul_(weight.detach()))

    def _count(self, value: int, effects: torch.Tensor) -> None:
        norm = float(torch.linalg.vector_norm(effects))
        # A mask's -inf meets a gradient of zero.
        norm = norm if math.isfinite(norm) else float(torch.linalg.vector_norm(effects.nan_to_num(0, 0, 0)))
        self.squares[value] += norm**2  # type: ignore[assignment]
