"""Finds the layers that may have integer weights, and shows their encoders what the samples give them.

A quarter of the batches is never shown, so that it can tell what a result does on new data.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from cachetools import LRUCache
from networkx.utils import UnionFind

from castplan.base.errors import CastplanError
from castplan.base.generation import MASK
from castplan.base.progress import Progress
from castplan.base.scratch import Scratch
from castplan.core.graph import Graph, Origin
from castplan.core.plan import Plan
from castplan.core.precisions import Inputs as IntegerInputs
from castplan.core.precisions import Precision
from castplan.core.rules import Kind
from castplan.ops.layers import Layer, as_rows, layer_in
from castplan.process.journal import Journal
from castplan.process.mapping import Mapper
from castplan.programs.program import Call, Inputs, Probe, Program
from castplan.weights.channels import evenly
from castplan.weights.encoder import Encoded, Encoder, Seen

_MOST_ROWS = 4096  # The rows that are kept of each input. More add little to its second moments.
_UNSEEN_EVERY = 4
_ENCODINGS_KEPT = 0.6  # As a share of the FP32 weights' bytes. One plan's take about a quarter.


def unseen_among(count: int) -> tuple[int, ...]:
    """The numbers of the batches that shape nothing. A single batch is one of them."""
    return tuple(range(count - 1, -1, -_UNSEEN_EVERY))[::-1]


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that share an input or a weight, and so a scheme and a shaping."""

    names: Mapping[int, str]  # For each op, the name of its weight.
    layers: Mapping[int, Layer]  # The ops that are not lookups, without their activations.
    shapes: Mapping[str, torch.Size]  # Each weight's, as (outputs, inputs, ...).
    encoder: Encoder

    @property
    def width(self) -> int:
        return next(iter(self.shapes.values()))[1]

    @property
    def elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def is_convolution(self) -> bool:
        return any(layer.geometry for layer in self.layers.values())

    def takes(self, precision: Precision) -> bool:
        integers = precision.integers
        if integers is None or not integers.fits(self.width):
            return False
        if integers.is_rotated and self.is_convolution:
            return False
        if integers.inputs is IntegerInputs.FIXED:
            return self.encoder.is_calibrated
        if self.is_convolution:
            return integers.bits == 8 and integers.inputs is IntegerInputs.FP32
        return bool(self.layers) or integers.inputs is IntegerInputs.FP32

    def bytes_as(self, precision: Precision) -> int:
        assert precision.integers is not None
        return sum(precision.integers.bytes_for(shape[0], shape.numel()) for shape in self.shapes.values())


class Calibration:
    def __init__(self, program: Program, batches: Sequence[Inputs], progress: Progress, journal: Journal) -> None:
        self._journal = journal
        self.unseen = unseen_among(len(batches))
        self._graph, seen = program.graph, [number for number in range(len(batches)) if number not in self.unseen]
        self._probe = _Inputs(program, math.ceil(_MOST_ROWS / max(len(seen), 1)))
        with progress.stage("calibrating", len(seen) or 1) as advance:
            for number in seen or self.unseen:
                program.observe(batches[number], self._probe)
                advance()
        self.groups = [self._group(ops, may_shape=bool(seen)) for ops in self._probe.groups()]
        self._by_op = {op: group for group in self.groups for op in group.names}
        self._mapper = Mapper(program.weight_bytes(None))
        room = _ENCODINGS_KEPT * program.weight_bytes(None) + (1 << 20)
        self._encoded: LRUCache[Hashable, dict[str, Encoded]] = LRUCache(room, getsizeof=_bytes_of)

    def encoded(self, plan: Plan) -> dict[int, Encoded]:
        """The weight of each op that has an integer scheme."""
        found: dict[int, Encoded] = {}
        for op, decision in enumerate(plan.ops):
            if decision.scheme and op not in found:
                group = self._checked_group(plan, op)
                weights = self._encoded.get(key := (group, decision.scheme))
                if weights is None:
                    weights = self._encoded[key] = self._encode(group, decision.precision)
                found |= {member: self._as_in_model(member, weights[name]) for member, name in group.names.items()}
        return found

    def some_rows(self, group: Group, op: int) -> torch.Tensor:
        """Gives a few rows of the op's input, or of its table if it is a lookup."""
        if op not in group.layers:
            return evenly(self._probe.layers[op].weight.detach(), 128).cpu()
        return evenly(self._probe.read([op]).rows, 128)

    def _encode(self, group: Group, precision: Precision) -> dict[str, Encoded]:
        assert precision.integers is not None
        encode = partial(group.encoder.encode, precision.integers)
        weights = self._journal.recalled(([*group.names], precision.name), encode, Encoded)
        return {name: weight._replace(stored=self._mapper.kept(weight.stored)) for name, weight in weights.items()}

    def _as_in_model(self, op: int, encoded: Encoded) -> Encoded:
        return encoded._replace(axes=torch.tensor([1, 0])) if self._probe.is_turned(op) else encoded

    def _checked_group(self, plan: Plan, op: int) -> Group:
        """A plan may have been edited, or made with other samples."""
        decision, group = plan.ops[op], self._by_op.get(op)
        problem = f"The plan gives {self._graph.ops[op]} the scheme {decision.scheme!r}"
        if group is None:
            raise CastplanError(f"{problem}, but it is no layer with a weight of its own that these samples reach.")
        if others := [member for member in group.names if plan.ops[member].scheme != decision.scheme]:
            raise CastplanError(
                f"{problem}, but not {self._graph.ops[others[0]]}, which shares its input or its weight. Give both "
                "one scheme, or neither."
            )
        if not group.takes(decision.precision):
            is_fixed = decision.precision.integers and decision.precision.integers.inputs is IntegerInputs.FIXED
            why = "which needs more samples than these. Give as many as the plan was made with, in several batches"
            raise CastplanError(f"{problem}, {why if is_fixed else 'which does not fit its shape'}.")
        return group

    def _group(self, ops: Sequence[int], may_shape: bool) -> Group:
        graph, found = self._graph, self._probe.layers
        names = {op: graph.values[graph.matrices_of(graph.ops[op])[0]].name for op in ops}
        weights = {names[op]: _by_outputs(found[op]) for op in ops}
        layers = {op: found[op] for op in ops if graph.ops[op].rule is not Kind.LOOKUP}
        # Each group of a grouped convolution reads other channels, so its weights' columns have no one input.
        may_shape = may_shape and bool(layers) and all(layer.geometry[3:] in ((), (1,)) for layer in layers.values())
        encoder = Encoder(weights, partial(self._probe.read, [*layers]) if may_shape else None, len(layers) < len(ops))
        return Group(names, layers, {name: weight.shape for name, weight in weights.items()}, encoder)


class _Inputs(Probe):
    """Keeps some rows of each layer's input on disk, so that only one layer's are ever in memory."""

    def __init__(self, program: Program, rows_a_call: int) -> None:
        self.layers: dict[int, Layer] = {}
        self._graph, self._wanted, self._rows_a_call = program.graph, set(program.encodable), rows_a_call
        self._folder, self._random = Scratch(), torch.Generator().manual_seed(0)
        self._file = self._folder.path / "rows"
        self._keys: dict[int, Hashable] = {}  # It is equal for the ops that read one tensor.
        self._places: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)  # Offsets in the file, and elements.
        self._bounds: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}
        self._first_readers: dict[Hashable, int] = {}
        self._weights: dict[int, torch.Tensor] = {}
        self._masks: list[torch.Tensor] = []

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        masks = (torch.as_tensor(mask) for name, mask in inputs.items() if name.endswith(MASK) and mask is not None)
        self._masks = [mask.flatten().bool() for mask in masks if mask.dim() == 2]

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        if self._graph.values[value].origin is Origin.WEIGHT and self._graph.values[value].root == value:
            self._weights.setdefault(value, tensor)

    def on_op(self, op: int, call: Call) -> None:
        node = self._graph.ops[op]
        layer = layer_in(node.key.name, call) if op in self._wanted else None
        if layer is None or not self._is_whole_weight(op, layer.weight):
            return
        if not layer.activation.numel():  # An expert that no token is routed to shows nothing to calibrate on.
            return
        self.layers.setdefault(op, layer._replace(activation=None))
        if node.rule is not Kind.LOOKUP:
            rows = as_rows(layer.activation, layer)
            key = self._keys[op] = _input_root(self._graph, op), rows.shape[1], bool(layer.geometry)
            if self._first_readers.setdefault(key, op) == op:
                self._keep(key, rows, is_image=bool(layer.geometry))

    def groups(self) -> Iterator[list[int]]:
        """A weight is encoded only if all its readers are such layers, and take it the same way round."""
        graph, sets = self._graph, UnionFind()
        for op, layer in self.layers.items():
            (root,), matrix = graph.matrices_of(graph.ops[op]), _by_outputs(layer)
            readers = [self.layers.get(reader) for reader, _ in graph.reads_of(root)]
            is_alike = all(other and _by_outputs(other).stride() == matrix.stride() for other in readers)
            if is_alike and set(graph.outputs).isdisjoint(graph.aliases[root]) and matrix.isfinite().all():
                sets.union(op, ("weight", root), self._keys.get(op, op))
        yield from sorted(sorted(op for op in members if isinstance(op, int)) for members in sets.to_sets())

    def read(self, ops: Sequence[int]) -> Seen:
        keys = list(dict.fromkeys(self._keys[op] for op in ops))
        least, most = (torch.stack(bounds) for bounds in zip(*(self._bounds[key] for key in keys), strict=True))
        places = sorted(place for key in keys for place in self._places[key])
        parts = [numpy.fromfile(self._file, numpy.float32, count, offset=offset) for offset, count in places]
        rows = torch.from_numpy(numpy.concatenate(parts)).view(-1, least.shape[1])
        return Seen(evenly(rows, _MOST_ROWS), least.amin(0), most.amax(0))

    def is_turned(self, op: int) -> bool:
        """Whether the model has the op's weight as (inputs, outputs)."""
        whole = self._weights[self._graph.matrices_of(self._graph.ops[op])[0]]
        return whole.stride() != _by_outputs(self.layers[op]).stride()

    def _is_whole_weight(self, op: int, weight: torch.Tensor) -> bool:
        """Whether the layer reads one weight, as it is or transposed."""
        roots = self._graph.matrices_of(self._graph.ops[op])
        whole = self._weights.get(roots[0]) if len(roots) == 1 else None
        forms = () if whole is None or not whole.numel() else (whole, whole.t()) if whole.dim() == 2 else (whole,)
        return any((form.shape, form.stride()) == (weight.shape, weight.stride()) for form in forms)

    def _keep(self, key: Hashable, rows: torch.Tensor, is_image: bool) -> None:
        real = next((mask for mask in self._masks if len(mask) == len(rows) and mask.any() and not is_image), None)
        rows = rows if real is None else rows[real.to(rows.device)]
        least, most = (bound.nan_to_num(0, 0, 0).cpu() for bound in (rows.amin(0), rows.amax(0)))
        # A filter also reads the zeros with which an image is padded.
        before = self._bounds.get(key, (torch.zeros_like(least),) * 2 if is_image else (least, most))
        self._bounds[key] = torch.minimum(before[0], least), torch.maximum(before[1], most)
        if len(rows) > self._rows_a_call:
            rows = rows[torch.randperm(len(rows), generator=self._random)[: self._rows_a_call].to(rows.device)]
        with self._file.open("ab") as file:
            self._places[key].append((file.tell(), rows.numel()))
            file.write(rows.nan_to_num(0, 0, 0).contiguous().cpu().numpy().data)


def _input_root(graph: Graph, op: int) -> int:
    computed = (operand.value for operand in graph.ops[op].operands if graph.origin(operand.value) is not Origin.WEIGHT)
    return graph.values[next(computed, graph.ops[op].results[0])].root


def _by_outputs(layer: Layer) -> torch.Tensor:
    return layer.weight.t() if layer.is_transposed else layer.weight


def _bytes_of(weights: Mapping[str, Encoded]) -> int:
    return sum(weight.stored.nbytes + weight.scales.nbytes for weight in weights.values())
