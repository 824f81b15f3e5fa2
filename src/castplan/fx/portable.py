"""Turns a converted module into an `ExportedProgram` that needs neither castplan nor the model's source."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar

import torch
from torch import fx
from torch.export import ExportedProgram

from castplan.base.errors import CastplanError, summary
from castplan.base.log import caught
from castplan.fx import nodes
from castplan.fx._compat import current_guards, set_guards, tracing
from castplan.fx.calling import conditions_in, free_sizes
from castplan.fx.module import ConvertedModule, new_module, parts_of
from castplan.fx.names import spellable
from castplan.inputs.conditions import Condition, conjuncts, spell, with_message
from castplan.inputs.containers import class_of
from castplan.inputs.interface import Interface
from castplan.inputs.resizing import with_ones
from castplan.inputs.samples import Batch
from castplan.inputs.short_steps import only_refuses_short_steps
from castplan.inputs.sizes import Sizes, only_excludes_one, shapes_of
from castplan.process._compat import leaves_with_paths, pytree
from castplan.process.no_autocast import AUTOCAST_REFUSAL
from castplan.process.probing import probing
from castplan.process.state import seeded
from castplan.programs.program import Inputs, chosen_entry

_TORCH_LIBRARIES = ("aten", "prims", "higher_order")


@dataclass(frozen=True)
class Exportable:
    """What the exporters start from. It implements `Converted` and `FileSource` of `programs.program`."""

    module: ConvertedModule
    initial_state: Mapping[str, torch.Tensor]
    example: Inputs  # It has no size of 1 that could be larger.
    outputs: Any  # Any result of the model will do, since only its structure matters.
    had_cache: bool = False
    _: KW_ONLY
    fixed_axes: Collection[tuple[int, ...]] = ()  # Export would leave these free where their size is 1.
    is_for_a_folder: bool = False  # Whether it is one of the calls that a generation is made of.
    plays_episodes: ClassVar[bool] = False

    @property
    def device(self) -> torch.device:
        return parts_of(self.module).device

    @property
    def is_stateful(self) -> bool:
        return bool(self.initial_state)

    @cached_property
    def interface(self) -> Interface:
        return parts_of(self.module).interface

    def source_for(self, format: str, method: str | None = None) -> "Exportable":
        chosen_entry(["forward"], method)
        return self

    def call(self, inputs: Inputs) -> tuple[str, Batch] | None:
        return "forward", self.batch(inputs)

    def other_sizes(self) -> list[tuple[Batch, Any]]:
        """Calls at other sizes, with their outputs. An exporter may silently fix a size that all the samples have."""
        found, consequence = [], "A resized sample is not a valid input, so it is left out."
        for inputs in (self.example, with_ones(self.interface.sizes, list(self.example))):
            with probing(self.device, consequence, RuntimeError, IndexError):
                outputs = self.outputs_for(self.batch(inputs))
                tensors = (leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, torch.Tensor))
                if not any(tensor.isnan().any() for tensor in tensors):
                    found.append((self.batch(inputs), outputs))
        return found

    def outputs_for(self, batch: Batch) -> Any:
        """What the module gives for a call of the file, from its first state."""
        state = {name: tensor.clone() for name, tensor in self.initial_state.items()}
        args, kwargs = batch.map(torch.clone)
        with seeded(self.device):
            return self.interface.output_structure.unflatten(pytree.tree_leaves(self._twin(state)(*args, **kwargs)))

    def notes(self) -> list[str]:
        uncached = ['The file holds one uncached forward pass. For a key-value cache, convert with task="generate".']
        ordered = sorted({*self.interface.ordered, *self.interface.keyword_order})
        in_order = [f"The model depends on the order in {', '.join(ordered)}. The file always uses the samples' order."]
        return [*(uncached if self.had_cache else []), *(in_order if ordered else [])]

    def batch(self, inputs: Inputs) -> Batch:
        """The arguments with which a saved file is called."""
        admitted = self.interface.gather(*self.interface.batch_of(inputs))
        return self.plain_interface().batch_of(admitted).map(lambda tensor: tensor.to(self.device, copy=True))

    def exported(self, fixed_to: Batch | None = None, fix_ones: bool = False) -> ExportedProgram:
        """Exports with free sizes, or those of `fixed_to`. `fix_ones` fixes the sizes that are 1 in the example."""
        if parts_of(self.module).packs:
            raise CastplanError(
                "This native result has weights packed for the CPU, and only the torchscript format can hold those. "
                'Save a .pt, or convert with target="generic" for the other formats.'
            )
        twin = self._twin(self.initial_state)
        batch = self.batch(self.example) if fixed_to is None else fixed_to
        batch = batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        shapes = free_sizes(twin, batch, self.fixed_axes) if fixed_to is None else None
        for size_one_is_free in (False,) if fix_ones else (True, False):
            try:
                with tracing(size_one_is_free):
                    program = torch.export.export(twin, *batch, dynamic_shapes=shapes, strict=False)
            except Exception as error:  # Export runs the user's operators, and raises errors of many kinds.
                caught("This attempt to export the converted graph failed.")
                failure = error
                continue
            # Each format checks the sizes at which the original's Python was found valid, whatever this trace assumed.
            # An exporter would run the program's own guards, and keep only the example's side of a `min` or an `or`.
            set_guards(program, [])
            _restore_sources(program.graph_module, parts_of(self.module).code)
            return program
        raise CastplanError(
            f"torch.export cannot capture the converted graph ({summary(failure)}). The result still runs in "
            "Python, and its plan can be saved."
        ) from failure

    def assumed_since(self, program: ExportedProgram, known: Collection[str]) -> list[Condition]:
        """The conditions on sizes that passes over an exported program have added to its `known` guards.

        Those that only set a size of 1 apart are left out. They come from checks of layout, and `other_sizes` tries 1.
        """
        added = [guard for guard in current_guards(program) if guard not in known]
        positions = self.plain_interface().by_argument(range(len(self.interface.slots)))
        conditions = (part for condition in conditions_in(added, positions) for part in conjuncts(condition))
        if self.is_for_a_folder:
            names, shapes = self.interface.names, shapes_of(self.example)
            conditions = (part for part in conditions if not only_refuses_short_steps(part, names, shapes))
        return [part for part in dict.fromkeys(conditions) if not only_excludes_one(part)]

    def flattening(self) -> list[str]:
        trees = self.interface.by_argument(self.example) | {"The output": self.outputs}
        notes = []
        for name, tree in trees.items():
            plain = _plain(tree)
            if pytree.tree_structure(plain) != pytree.tree_structure(tree):
                paths = zip(leaves_with_paths(plain), leaves_with_paths(tree), strict=True)
                leaves = (_renamed(pytree.keystr(new), pytree.keystr(old)) for (new, _), (old, _) in paths)
                notes.append(
                    f"{name} ({class_of(tree).__name__}) is a {type(plain).__name__} of plain values in the file: "
                    f"{', '.join(leaves)}."
                )
        return notes

    def plain_interface(self) -> Interface:
        """The interface of a saved file, whose arguments and results are nested in tuples, lists and dicts alone."""
        interface = self.interface
        trees = zip(interface.arguments.items(), interface.by_argument(self.example).values(), strict=True)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return replace(
            interface,
            signature=inspect.Signature([inspect.Parameter(name, kind) for name in interface.arguments]),
            positional=tuple(interface.arguments),
            arguments={name: nested and pytree.tree_structure(_plain(tree)) for (name, nested), tree in trees},
            # Checked first, these keep export from giving an input a size like min(512, n), which AOTInductor refuses.
            sizes=Sizes(interface.sizes.simple_limits()),
            output_structure=pytree.tree_structure(_plain(self.outputs)),
            returns_boxes=False,
            distinct=(),
            ordered=frozenset(),
            keyword_order=(),
        )

    def _twin(self, state: Mapping[str, torch.Tensor]) -> ConvertedModule:
        """The same code and weights behind the interface of a saved file, with `state` in place of some weights."""
        parts = parts_of(self.module)
        weights = [
            replace(weight, tensor=state.get(weight.names[0], weight.tensor).detach().to(weight.tensor.device))
            for weight in parts.weights
        ]
        names = spellable([name for weight in weights for name in weight.names])  # The stock loaders generate code.
        weights = [replace(weight, names=tuple(names.get(name, name) for name in weight.names)) for weight in weights]
        return new_module(*parts._replace(interface=self.plain_interface(), weights=weights))

    def separate_inputs(self) -> list[tuple[int, int, str]]:
        """The pairs of flat inputs that must not be one tensor, each with the message that says so."""
        names, why = self.interface.names, "must be separate tensors, since the model computes something else for one"
        return [(one, other, f"{names[one]} and {names[other]} {why}") for one, other in self.interface.distinct]

    def guards_on_the_call(self, device: torch.device) -> list[str]:
        """What a program for this device must check. Its inputs tell if it has been moved since."""
        code, slots = self._inputs_in_guards(), self.interface.slots
        kinds = (f"{name}.device.type" for name, slot in zip(code, slots, strict=True) if slot.dtype)
        kind = next(kinds, repr(device.type))  # The meta device has no autocast, and torch raises if it is asked.
        on_sizes = self.interface.sizes.with_messages(self.interface.names)
        guards = [(spell(condition, code, "{name}.size()[{axis}]"), message) for condition, message in on_sizes]
        guards += [(f"{kind} == 'meta' or not torch.is_autocast_enabled({kind})", AUTOCAST_REFUSAL)]
        guards += [(f"{code[one]} is not {code[other]}", why) for one, other, why in self.separate_inputs()]
        return [with_message(*guard) for guard in guards]

    def _inputs_in_guards(self) -> list[str]:
        arguments = self.plain_interface().by_argument(self.example)
        return [f"L{pytree.keystr(path)}" for path, _ in leaves_with_paths(arguments)]


def nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    """All the nodes, including those inside branches and loops."""
    return [node for inner in module.modules() if isinstance(inner, fx.GraphModule) for node in inner.graph.nodes]


def custom_operators(program: ExportedProgram) -> list[str]:
    """The operators that must be registered before the program can be loaded."""
    names = set(map(nodes.name_of, nodes_of(program.graph_module)))
    return sorted(name for name in names if name and name.partition("::")[0] not in _TORCH_LIBRARIES)


def _restore_sources(exported: fx.GraphModule, code: fx.GraphModule) -> None:
    """Exporting again blames every op on castplan's own forward. Ops of one name keep their order, though."""

    def by_name(module: fx.GraphModule) -> dict[str, list[fx.Node]]:
        found = defaultdict(list)
        for node in nodes_of(module):
            found[nodes.name_of(node)].append(node)
        return found

    before = by_name(code)
    for name, group in by_name(exported).items():
        traces = [node.meta.get("stack_trace") for node in before[name]]
        for node, trace in zip(group, traces if name and len(traces) == len(group) else repeat(None), strict=False):
            if "stack_trace" in node.meta:
                node.meta["stack_trace"] = trace or ""


def _plain(tree: Any) -> Any:
    """The same leaves in the same order, in nothing but tuples, lists and dicts."""
    if pytree.tree_is_leaf(tree):
        return tree
    children = leaves_with_paths(tree, is_leaf=lambda node: node is not tree)
    values = [_plain(child) for _, child in children]
    keys = [getattr(path[0], "key", getattr(path[0], "name", None)) for path, _ in children]
    if isinstance(tree, tuple | list) or None in keys:
        return values if isinstance(tree, list) else tuple(values)
    return dict(zip(keys, values, strict=True))


def _renamed(new: str, old: str) -> str:
    return new if new == old else f"{new} was {old}"
