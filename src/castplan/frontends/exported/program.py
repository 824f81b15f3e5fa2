"""A captured model that can be run under a plan and rewritten."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from castplan.frontends import huggingface
from castplan.frontends.exported import batch_norm, nodes, packed
from castplan.frontends.exported.clean import clean
from castplan.frontends.exported.constants import Folder
from castplan.frontends.exported.describe import describe
from castplan.frontends.exported.execute import Executor
from castplan.frontends.exported.module import ConvertedModule, compile_graph, new_module
from castplan.frontends.exported.portable import Source
from castplan.frontends.exported.rewrite import Rewriter, Rewritten
from castplan.frontends.exported.weights import (
    Copies,
    Weight,
    check_no_overlap,
    memory_of,
    shapes_digest,
    values_digest,
    weights_of,
)
from castplan.frontends.interface import Interface
from castplan.frontends.program import Call, Inputs, Probe, Run
from castplan.frontends.python_model import class_names
from castplan.frontends.resizing import without_ones
from castplan.planning.plan import Fingerprints, Plan
from castplan.torch_state import seeded

# How much constant folding may add to the weights. A generic result is for shipping, a native one for speed.
_FOLDING_GROWTH = {"generic": 0.002, "native": 0.1}


class CapturedProgram:
    """Implements `frontends.program.Program`. It reads the original's weights and never writes to them."""

    def __init__(
        self,
        exported: ExportedProgram,
        interface: Interface,
        device: torch.device,
        model: nn.Module | None = None,
    ) -> None:
        self.interface = interface
        self.device = device
        self.notes: list[str] = []
        self._model = model
        self._all_weights = weights_of(exported)
        self._cleaned = clean(exported, self._all_weights)
        names = [slot.name for slot in interface.slots]
        self.graph, self._index = describe(self._cleaned, names, class_names(model) if model is not None else {})
        self._written = nodes.written_placeholders(self._cleaned.graph)
        self.written_weights = [weight for node, weight in self._cleaned.weights.items() if node in self._written]
        check_no_overlap(self.written_weights, self._cleaned.weights.values())
        self._low_copies = Copies()
        self._folder = Folder(device, self._for_one_run)
        self._packs: dict[packed.Packing, packed.PackedWeight] = {}

    @cached_property
    def fingerprints(self) -> Fingerprints:
        values = values_digest(self._cleaned.weights.values())
        return Fingerprints(shapes_digest(self._all_weights), self.graph.fingerprint, values)

    @cached_property
    def packable(self) -> Mapping[int, packed.Packable]:
        return packed.find_packable(self._cleaned, self._index) if packed.is_available(self.device) else {}

    def run_fp32(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        weights = [self._for_one_run(weight, weight.tensor.dtype) for weight in self._cleaned.weights.values()]
        return self._run(Executor(self._cleaned.graph, self._index, probe), weights, inputs)

    def runner(self, plan: Plan, emulate: bool, probe: Probe | None = None) -> Run:
        rewritten = self._rewritten(plan)

        def run(inputs: Inputs) -> Any:
            state = [self._for_one_run(weight, dtype) for weight, dtype in rewritten.weights.values()]
            state += [self._pack(packing).packed for packing in rewritten.packings]
            pairs = zip(inputs, rewritten.input_dtypes, strict=True)
            cast = [value.to(dtype) if dtype else value for value, dtype in pairs]
            return self._run(Executor(rewritten.graph, probe=probe, emulate=emulate), state, cast)

        return run

    def packed_kernel(self, op: int, call: Call) -> Callable[[], Any]:
        activation, weights = (
            call.args[self.packable[op].position],
            self._pack(self.packable[op].packing).packed,
        )
        return lambda: packed.KERNEL(activation, weights)

    def rewrite(self, plan: Plan) -> ConvertedModule:
        rewritten = self._rewritten(plan)
        own = Copies()  # the result shares no memory with the original
        weights = [
            weight
            if weight.is_derived
            else replace(
                weight, tensor=(own if dtype == weight.tensor.dtype else self._low_copies).get(weight.tensor, dtype)
            )
            for weight, dtype in rewritten.weights.values()
        ]
        packs = [
            (
                f"{self._cleaned.weights[nodes.base_of(packing.matrix)].names[0]}_packed{number}",
                self._pack(packing),
            )
            for number, packing in enumerate(rewritten.packings)
        ]
        interface = self.interface
        if plan.policy.io == "low":
            pairs = zip(interface.slots, rewritten.input_dtypes, strict=True)
            slots = (replace(slot, dtype=dtype, any_float=True) if dtype else slot for slot, dtype in pairs)
            interface = replace(interface, slots=tuple(slots))
        return new_module(compile_graph(rewritten.graph), interface, weights, packs, self.device)

    def converted(self, plan: Plan, example: Inputs, outputs: Any) -> Source:
        copies = {weight: weight.tensor.detach().clone() for weight in self.written_weights}
        state = {name: tensor for weight, tensor in copies.items() for name in weight.names}
        example = without_ones(self.interface.sizes, list(example))
        return Source(self.rewrite(plan), state, example, outputs, huggingface.CACHE_NOTE in self.notes)

    def call(self, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        args, kwargs = self.interface.batch_of(inputs).map(torch.clone)
        return partial(module, *args, **kwargs)

    def size_limits(self) -> list[str]:
        return self.interface.size_limits()

    def original(self) -> nn.Module | None:
        if self._model is None:
            return None
        try:
            with huggingface.cache_off(self._model):
                return copy.deepcopy(self._model).requires_grad_(False)
        except (RuntimeError, TypeError):  # it holds a lock, a handle or a tensor that is not a leaf
            return None

    def weight_bytes(self, plan: Plan | None) -> int:
        if plan is None:
            return _unique_bytes((weight, weight.tensor.dtype) for weight in self._cleaned.weights.values())
        rewritten = self._rewritten(plan)
        operands = (packed.operands_of(packing, self._cleaned.weights) for packing in rewritten.packings)
        return _unique_bytes(rewritten.weights.values()) + sum(
            2 * matrix.numel() + (0 if bias is None else bias.nbytes) for matrix, bias in operands
        )

    def _rewritten(self, plan: Plan) -> Rewritten:
        rewritten = Rewriter(self._cleaned, self.graph, self._index, self.packable, self._foldable, plan).rewrite()
        weights = self._folder.fold(rewritten.graph, rewritten.weights, _FOLDING_GROWTH[plan.policy.target])
        return replace(rewritten, weights=weights)

    @cached_property
    def _foldable(self) -> list[batch_norm.Foldable]:
        return batch_norm.find_foldable(self._cleaned)

    def _run(self, executor: fx.Interpreter, state: list[Any], inputs: Inputs) -> Any:
        pairs = zip(self._cleaned.inputs, inputs, strict=True)
        fresh = [value.clone() if node in self._written else value for node, value in pairs]
        with seeded(self.device):
            return self.interface.output_structure.unflatten(executor.run(*state, *fresh))

    def _for_one_run(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        if dtype != weight.tensor.dtype:
            return self._low_copies.get(weight.tensor, dtype)
        return weight.tensor.detach().clone() if weight in self.written_weights else weight.tensor.detach()

    def _pack(self, packing: packed.Packing) -> packed.PackedWeight:
        if packing not in self._packs:
            self._packs[packing] = packed.PackedWeight(*packed.operands_of(packing, self._cleaned.weights))
        return self._packs[packing]


def _unique_bytes(weights: Iterable[tuple[Weight, torch.dtype]]) -> int:
    sizes = {(memory_of(weight.tensor), dtype): weight.tensor.numel() * dtype.itemsize for weight, dtype in weights}
    return sum(sizes.values())
