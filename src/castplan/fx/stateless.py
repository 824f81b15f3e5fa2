"""Turns the buffers that a model writes into inputs and outputs, for the formats that hold no state."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from castplan.fx.module import new_module, parts_of
from castplan.fx.portable import Exportable
from castplan.inputs.conditions import SIZE, Condition, operation
from castplan.inputs.interface import Interface, Slot
from castplan.inputs.sizes import Sizes
from castplan.metrics.outputs import named_outputs
from castplan.process._compat import pytree


@dataclass(frozen=True)
class Stateless(Exportable):
    """The state comes after the model's own inputs, and its new values after the model's own outputs."""

    state: Mapping[str, torch.Tensor] = field(default_factory=dict)  # The first values, by the names of the inputs.


def state_names(buffers: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """The name of each buffer's input. `a.b` and `a_b` are spelled alike, so the second gets a prefix."""
    names: dict[str, str] = {}
    used = set(taken)
    for buffer in sorted(buffers):
        name = re.sub(r"\W", "_", buffer)
        name = name if name.isidentifier() else f"state_{name}"
        while name in used:
            name = f"state_{name}"
        names[buffer] = name
        used.add(name)
    return names


def without_state(source: Exportable) -> Stateless:
    parts, interface = parts_of(source.module), source.interface
    written = {number: weight for number, weight in enumerate(parts.weights) if weight.names[0] in source.initial_state}
    outputs = dict(named_outputs(source.outputs))
    buffers = [weight.names[0] for weight in written.values()]
    names = state_names(buffers, {*interface.arguments, *outputs})
    state = {names[buffer]: source.initial_state[buffer] for buffer in buffers}
    outputs |= state
    interface = replace(
        interface,
        arguments={**interface.arguments, **dict.fromkeys(state)},
        slots=(*interface.slots, *(Slot(name, tensor.dtype, tensor.dim()) for name, tensor in state.items())),
        output_structure=pytree.tree_structure(outputs),
        returns_boxes=False,
    )
    conditions, *corners = ((*region, *_fixed_sizes(interface, state.values())) for region in interface.sizes.regions)
    module = new_module(
        _passing(parts.code, written),
        replace(interface, sizes=Sizes(conditions, corners)),
        [weight for number, weight in enumerate(parts.weights) if number not in written],
        parts.packs,
        parts.device,
    )
    return Stateless(module, {}, [*source.example, *state.values()], outputs, source.had_cache, state)


def _fixed_sizes(interface: Interface, state: Collection[torch.Tensor]) -> list[Condition]:
    numbered = enumerate(state, len(interface.slots) - len(state))
    return [operation("Eq", SIZE[index, axis], n) for index, tensor in numbered for axis, n in enumerate(tensor.shape)]


def _passing(code: fx.GraphModule, written: Collection[int]) -> fx.GraphModule:
    """The code with these placeholders moved to the end. It writes to copies of them, and returns those too."""
    graph = copy.deepcopy(code.graph)
    placeholders = graph.find_nodes(op="placeholder")
    body, output = placeholders[-1].next, graph.output_node()
    moved = [placeholders[number] for number in written]
    for node in moved:
        body.prepend(node)
    for node in moved:
        readers = list(node.users)
        with graph.inserting_before(body):
            own = graph.call_function(torch.ops.aten.clone.default, (node,))
        for reader in readers:
            reader.replace_input_with(node, own)
        output.args = ((*pytree.tree_leaves(output.args[0]), own),)
    return fx.GraphModule(code, graph)
