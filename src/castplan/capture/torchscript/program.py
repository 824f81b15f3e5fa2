"""A TorchScript model that can be run under a plan and rewritten.

It runs in its own interpreter, with a probe operator that calls back into Python. Its values carry no dtypes, so a
first pass over the samples finds them.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn

from castplan.base.log import caught
from castplan.capture.torchscript import _compat, building, ir
from castplan.capture.torchscript.describe import describe
from castplan.capture.torchscript.free_sums import free_sums
from castplan.capture.torchscript.frozen import Frozen
from castplan.capture.torchscript.original import Original
from castplan.capture.torchscript.rewrite import Rewriter
from castplan.capture.torchscript.running import Runnable, Seen, watch_values
from castplan.capture.torchscript.source import ExportableScript
from castplan.capture.torchscript.storing import Storing
from castplan.core.edits import Edits
from castplan.core.plan import Fingerprints
from castplan.models.python_model import fingerprints_of
from castplan.ops.aten import kind_of
from castplan.process._compat import pytree
from castplan.programs.program import Call, Inputs, OpFailure, Probe, Run
from castplan.weights.store import Copies, memory_of


class ScriptProgram:
    """Implements `Program`. Inputs are a method's name and then its arguments."""

    layers: Collection[int] = ()
    encodable: Collection[int] = ()
    is_torch = True

    def __init__(
        self,
        module: torch.jit.ScriptModule,
        frozen: Frozen,
        examples: Mapping[str, Inputs],
        seen: Seen,
        classes: Mapping[str, tuple[str, ...]],
        pins: Sequence[str],
        device: torch.device,
        reference: Original,
    ) -> None:
        """`examples` has one call of each method that has samples."""
        self._reference = reference
        self.device = device
        self.notes: list[str] = []
        self.examples = examples
        self._module, self._frozen, self.entries = module, frozen, list(examples)
        sums = free_sums(frozen, examples.values(), device)
        self.graph, self._index = describe(frozen, self.entries, seen, classes, pins, sums)
        self._low_copies = Copies()
        self._probe = Probe()
        self._fp32 = cache(self._fp32_runnable)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(dict(self._module.named_parameters(remove_duplicate=False)), self.graph)

    def entry_of(self, inputs: Inputs) -> str:
        return inputs[0]

    def positions(self, inputs: Inputs) -> Mapping[str, Any]:
        structure = pytree.tree_structure(list(inputs))
        names = (argument.name for argument in self._frozen.methods[inputs[0]].schema.arguments)
        return dict(zip(names, structure.unflatten(range(structure.num_leaves)), strict=True))

    def admit(self, inputs: Inputs) -> None:
        """The graph takes whatever the module does."""

    @contextmanager
    def in_turn(self, entry: str) -> Iterator[None]:
        with self._frozen.in_turn(), self._reference.in_turn():
            yield

    def observe(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        self._probe = probe or Probe()
        return self._fp32(inputs[0], probe is not None)(inputs)

    def reference(self, inputs: Inputs) -> Any:
        return self._reference(inputs)

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        storing = self._storing(edits)
        current: list[int | None] = [None]

        @cache
        def runnable(method: str, marked: bool) -> Runnable:
            source = self._frozen.graphs[method]
            graph, copies = ir.copy_of(source)
            rewriter = self._rewriter(edits, storing, graph, copies, partial(building.load_as_constant, graph), emulate)
            probes, after = ir.Probes(graph), ir.successors(graph)
            rewriter.rewrite(source)
            for node, (op, *_) in self._index.ops.items():
                if marked and node in copies:
                    probes.add(copies[node], [], partial(_mark, current, op))
                for value in node.outputs() if probe and node in copies and not next(node.blocks(), None) else ():
                    if probe and value in self._index.values and node not in storing.replacements:
                        listener = partial(probe.on_value, self._index.values[value])
                        probes.add(after[copies[node]], rewriter.value_for(value), listener)
            _compat.remove_dead_code(graph)
            return Runnable(self._frozen, graph, probes, self.device)

        def run(inputs: Inputs, trial_batch: int | None) -> Any:
            try:
                return runnable(inputs[0], False)(inputs)
            except OpFailure:
                caught("The run failed. It is repeated with a probe before each op, to learn which one it was.")
                return runnable(inputs[0], True)(inputs, lambda: current[0])

        return run

    def build(self, edits: Edits) -> torch.jit.ScriptModule:
        storing = self._storing(edits)
        rewriter = partial(self._rewriter, edits, storing)
        return building.build(Frozen(self._module), self._frozen, self.entries, storing, rewriter, self.device)

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> ExportableScript:
        return ExportableScript(self.build(edits), self._frozen.state, self.examples, self.device)

    def call(self, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        return partial(getattr(module, inputs[0]), *pytree.tree_map_only(torch.Tensor, torch.clone, inputs[1:]))

    def size_limits(self) -> list[str]:
        return []

    def original(self, borrows_weights: bool = False) -> nn.Module | None:
        return copy.deepcopy(self._module)

    def forget_trials(self) -> None:
        self._low_copies = Copies()

    def weight_bytes(self, edits: Edits | None) -> int:
        if edits is None:
            tensors = [weight.tensor for weight in self._frozen.weights.values()]
        else:
            tensors = list(self.build(edits).state_dict().values())
        return sum({(memory_of(tensor), tensor.dtype): tensor.nbytes for tensor in tensors}.values())

    def _storing(self, edits: Edits) -> Storing:
        return Storing(self.graph, self._index, edits, self._frozen.weights, self._low_copies)

    def _rewriter(self, edits: Edits, *rest: Any) -> Rewriter:
        return Rewriter(self.graph, self._index, edits, *rest)

    def _fp32_runnable(self, method: str, probed: bool) -> Runnable:
        graph, copies = ir.copy_of(self._frozen.graphs[method])
        probes, after = ir.Probes(graph), ir.successors(graph)
        if probed:
            values = {copies[value]: number for value, number in self._index.values.items() if value in copies}
            watch_values(graph, probes, {value: partial(self._on_value, number) for value, number in values.items()})
        for node, ops in self._index.ops.items():
            if probed and node in copies:
                is_heavy = kind_of(node.kind()).is_heavy
                shown = [*copies[node].inputs(), copies[node].outputsAt(0)] if is_heavy else []
                function = ir.operator_of(node) if is_heavy else tuple
                probes.add(after[copies[node]], shown, partial(self._on_ops, ops, function))
        return Runnable(self._frozen, graph, probes, self.device)

    def _on_value(self, value: int, tensor: torch.Tensor) -> None:
        self._probe.on_value(value, tensor)

    def _on_ops(self, ops: Sequence[int], function: Callable[..., Any], shown: tuple[Any, ...]) -> None:
        """Only a heavy op's arguments and result are of interest."""
        for op in ops:
            self._probe.on_op(op, Call(function, shown[:-1], {}, shown[-1] if shown else None))


def _mark(current: list[int | None], op: int, _: object) -> None:
    current[0] = op
