"""A captured model that can be run under a plan and rewritten."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.log import caught
from castplan.capture import entries, huggingface
from castplan.capture.eager_runs import call_model, run_eagerly
from castplan.capture.exported.lowering import Lowered, Lowering, named, unique_bytes
from castplan.capture.exported.value_reads import Site
from castplan.capture.unchanged import held_in_fp32
from castplan.core.edits import Edits
from castplan.core.plan import Fingerprints
from castplan.core.rules import Role
from castplan.fx import nodes
from castplan.fx._compat import unlifted
from castplan.fx.clean import clean
from castplan.fx.describe import describe
from castplan.fx.direct_calls import call_directly
from castplan.fx.execute import Executor
from castplan.fx.gelu import fuse_gelu
from castplan.fx.module import ConvertedModule, Parts, compile_graph, new_module
from castplan.fx.portable import Exportable
from castplan.fx.prefixes import Resuming, new_snapshots
from castplan.inputs.containers import unboxed
from castplan.inputs.interface import Interface
from castplan.inputs.resizing import without_ones
from castplan.inputs.samples import Batch
from castplan.models.python_model import class_names, copy_of, fingerprints_of, preserved
from castplan.ops.layers import LOOKUP
from castplan.process.state import seeded
from castplan.programs.program import Inputs, Probe, Run
from castplan.weights.store import Kind, Weight, check_no_overlap, identity, weights_of

_LEAST_SNAPSHOT_BYTES = 16 << 20


class CapturedProgram:
    """Implements `Program`. It reads the original's weights and never writes to them."""

    entries = ("forward",)
    is_torch = True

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
        self.had_cache = False  # Whether capture turned a key-value cache off.
        self.traced_reads: Collection[Site] = ()  # Where tracing saw the model read a tensor's values.
        self.traced_calls: Collection[Site] = ()  # Where it saw the model's own code call torch.
        self._takes_low_inputs = False  # Whether the user's own model is low, and this is a copy of it in FP32.
        self._model = model
        self._source = unlifted(exported)[0] if model is None else model
        self._all_weights = weights_of(exported) if model is None else _named_apart(weights_of(exported), model)
        self._cleaned = clean(exported, self._all_weights)
        fuse_gelu(self._cleaned.graph)
        names = [slot.name for slot in interface.slots]
        self.graph, self._index = describe(self._cleaned, names, class_names(model) if model is not None else {})
        self._written = nodes.written_placeholders(self._cleaned.graph)
        self.written_weights = [weight for node, weight in self._cleaned.weights.items() if node in self._written]
        check_no_overlap(self.written_weights, self._cleaned.weights.values())
        self._turn: dict[Weight, torch.Tensor] | None = None  # The state, while runs take turns.
        self.forget_trials()

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.parameters, self.graph)

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: weight.tensor for name, weight in self._all_weights.items() if weight.kind is Kind.PARAMETER}

    @property
    def weights(self) -> Collection[Weight]:
        """The weights that the graph reads."""
        return self._cleaned.weights.values()

    @property
    def written_tensors(self) -> list[torch.Tensor]:
        """The parameters of the original that a call writes to, under all the objects that share their memory."""
        written = {identity(weight.tensor) for weight in self.written_weights}
        return [tensor for tensor in self._source.parameters() if identity(tensor) in written] if written else []

    @property
    def has_custom_operators(self) -> bool:
        return any(not op.key.name.startswith(("aten::", "prims::", "higher_order::")) for op in self.graph.ops)

    @property
    def layers(self) -> Collection[int]:
        return self._lowering.layers

    @property
    def encodable(self) -> Collection[int]:
        ops, top_level = self._index.ops, self._cleaned.graph.nodes
        lookups = (node for node in top_level if node in ops and nodes.name_of(node) == LOOKUP)
        return {*self.layers, *(ops[node] for node in lookups if node.args[0] not in self._written)}

    def take_low_inputs(self) -> None:
        self._takes_low_inputs = True
        slots = (replace(slot, any_float=slot.dtype == torch.float32) for slot in self.interface.slots)
        self.interface = replace(self.interface, slots=tuple(slots))

    def expect_writes_to(self, names: Collection[str]) -> None:
        """Another entry changes these weights, so nothing may be computed from them in advance."""
        for node, weight in self._cleaned.weights.items():
            node.meta[nodes.CHANGES] = weight.names[0] in names

    def entry_of(self, inputs: Inputs) -> str:
        return "forward"

    def positions(self, inputs: Inputs) -> Mapping[str, Any]:
        return self.interface.by_argument(range(len(inputs)))

    def admit(self, inputs: Inputs) -> None:
        self.interface.flatten(*self.interface.batch_of(inputs))

    @contextmanager
    def in_turn(self, entry: str = "forward") -> Iterator[None]:
        with ExitStack() as self._after_turn:
            self._turn, self._model_is_preserved = {}, False
            try:
                yield
            finally:
                self._turn = None

    def observe(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        if probe:
            probe.on_inputs(dict(zip(self.interface.names, inputs, strict=True)))
        weights = [self._for_one_run(weight, weight.tensor.dtype) for weight in self.weights]
        return self._run(Executor(self._cleaned.graph, self._index, probe).run, weights, inputs)

    def with_gradients(self, inputs: Inputs, probe: Probe) -> Any:
        if self._written or any(nodes.subgraph_of(node) for node in self._cleaned.graph.nodes):
            raise RuntimeError("The graph has state, branches or loops.")
        weights = [
            weight.tensor.detach()
            if self._is_statistic(self._index.values.get(node))
            else _needing_gradient(weight.tensor)
            for node, weight in self._cleaned.weights.items()
        ]
        executor = Executor(self._cleaned.graph, self._index, probe)
        return self._run(executor.run, weights, [*map(_needing_gradient, inputs)])

    def _is_statistic(self, root: int | None) -> bool:
        """Whether an op reads this weight as a statistic, which is never rounded and has no gradient."""
        return root is not None and any(read.role is Role.STATISTIC for _, read in self.graph.reads_of(root))

    def forget_trials(self) -> None:
        self._lowering = Lowering(self._cleaned, self.graph, self._index, self.device)
        self._snapshots = new_snapshots(max(self.weight_bytes(None) // 8, _LEAST_SNAPSHOT_BYTES))

    def observe_in_turn(self, calls: Iterable[Inputs]) -> Iterator[Any]:
        """Each call sees the state that the one before it left, whatever the model does in between."""
        weights = [self._for_one_run(weight, weight.tensor.dtype) for weight in self.weights]
        return (self._run(Executor(self._cleaned.graph, self._index).run, weights, inputs) for inputs in calls)

    def reference(self, inputs: Inputs) -> Any:
        batch = self.interface.batch_of(inputs)
        if self._turn is None:
            return self.run_model(batch)
        if not self._model_is_preserved:
            self._after_turn.enter_context(huggingface.cache_off(self._source))
            self._after_turn.enter_context(preserved(self._source, self.written_tensors))
            self._model_is_preserved = True
        return call_model(self._source, batch, self.device)

    def run_model(self, batch: Batch, watcher: AbstractContextManager[Any] | None = None) -> Any:
        with huggingface.cache_off(self._source):
            return run_eagerly(self._source, batch, self.device, self.written_tensors, watcher)

    def lowered(self, edits: Edits) -> Lowered:
        return self._lowering.lower(edits)

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        lowered, length = self._lowering.lower(edits), len(self._cleaned.graph.nodes)
        whole = cache(lambda: Executor(lowered.graph, probe=probe, emulate=emulate))
        resuming = cache(lambda: Resuming(lowered.graph, lowered.contents, emulate, self._snapshots, length))

        def run(inputs: Inputs, trial_batch: int | None) -> Any:
            state = [self._for_one_run(*stored) for stored in lowered.weights]
            state += [pack.weight.packed for pack in lowered.packs]
            pairs = zip(inputs, lowered.input_dtypes, strict=True)
            cast = [value.to(dtype) if dtype else value for value, dtype in pairs]
            start = whole().run if trial_batch is None else partial(resuming().resume, trial_batch)
            return self._run(start, state, cast)

        return run

    def build(self, edits: Edits) -> ConvertedModule:
        return new_module(*self.parts(edits, self.lowered(edits)))

    def parts(self, edits: Edits, lowered: Lowered) -> Parts:
        policy, slots = edits.plan.policy, []
        for slot, dtype in zip(self.interface.slots, lowered.input_dtypes, strict=True):
            is_cast = dtype is not None and (policy.io == "low" or dtype != slot.dtype)
            slots.append(replace(slot, dtype=dtype, any_float=True) if is_cast else slot)
        code = compile_graph(call_directly(lowered.graph) if policy.goal.has_kernels else lowered.graph)
        interface = replace(self.interface, slots=tuple(slots))
        return Parts(code, interface, self._lowering.own_weights(lowered), named(lowered.packs), self.device)

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> Exportable:
        return self.exportable(self.build(edits), example, outputs)

    def exportable(self, module: ConvertedModule, example: Inputs, outputs: Any) -> Exportable:
        copies = {weight: weight.tensor.detach().clone() for weight in self.written_weights}
        state = {name: tensor for weight, tensor in copies.items() for name in weight.names}
        return Exportable(module, state, without_ones(self.interface.sizes, list(example)), outputs, self.had_cache)

    def call(self, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        args, kwargs = unboxed(self.interface.batch_of(inputs).map(torch.clone))
        return partial(module, *args, **kwargs)

    def size_limits(self) -> list[str]:
        return self.interface.size_limits()

    def original(self, borrows_weights: bool = False) -> nn.Module | None:
        if self._model is None or self._takes_low_inputs or entries.owner_of(self._model) is not self._model:
            return None
        plain = (weight for weight in self._model.parameters() if type(weight) is nn.Parameter)
        lent = plain if borrows_weights and not self.written_weights else ()
        borrowed: dict[Any, Any] = {weight: nn.Parameter(weight.detach(), requires_grad=False) for weight in lent}
        try:
            with huggingface.cache_off(self._model):
                twin = copy_of(self._model, borrowed).requires_grad_(False)
                return held_in_fp32(twin, self.interface.takes_whole_batches)
        except (RuntimeError, TypeError):
            caught("The model cannot be copied. It may hold a lock or a handle.")
            return None

    def weight_bytes(self, edits: Edits | None) -> int:
        if edits is None:
            return unique_bytes([(weight, weight.tensor.dtype) for weight in self._cleaned.weights.values()])
        return self._lowering.lower(edits).weight_bytes

    def _run(self, start: Callable[..., Any], state: list[Any], inputs: Inputs) -> Any:
        pairs = zip(self._cleaned.inputs, inputs, strict=True)
        fresh = [value.clone() if node in self._written else value for node, value in pairs]
        with seeded(self.device):
            return self.interface.output_structure.unflatten(start(*state, *fresh))

    def _for_one_run(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        tensor = self._lowering.tensor(weight, dtype)
        if weight not in self.written_weights:
            return tensor
        state = {} if self._turn is None else self._turn
        if weight not in state:
            state[weight] = tensor.clone()
        return state[weight]


def _needing_gradient(value: Any) -> Any:
    """An alias, so that the user's tensor is not marked. What an earlier call of an episode made keeps its history."""
    is_fp32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.detach().requires_grad_() if is_fp32 and value.grad_fn is None else value


def _named_apart(weights: Mapping[str, Weight], model: nn.Module) -> Mapping[str, Weight]:
    """Export numbers the constants that code makes, so those of two entries would have the same names."""
    if (entry := entries.name_of(model)) == "forward":
        return weights
    renamed = {
        weight: replace(weight, names=tuple(f"{name}_of_{entry}" for name in weight.names))
        for weight in weights.values()
        if weight.kind is Kind.CONSTANT and not entries.is_attribute(model, weight.names[0])
    }
    return {name: renamed.get(weight, weight) for name, weight in weights.items()}
