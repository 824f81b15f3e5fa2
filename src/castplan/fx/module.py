"""The module that a conversion returns.

It is not `ExportedProgram.module()`. That one reports training mode, raises on `.eval()`, rejects a positional
argument that was exported by keyword, and has its devices baked in.
"""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from castplan._pickles import KINDS, call_of, source_of, stored_as
from castplan.base.errors import CastplanError
from castplan.fx import nodes
from castplan.fx.recurrent import flatten_recurrent_weights
from castplan.inputs.interface import Interface
from castplan.process._compat import autocast_disabled, autocast_is_on, registries_of
from castplan.process.devices import refuse_casts
from castplan.process.tf32 import fp32_while_serving
from castplan.process.tracing import keep_this_graph_in_fp32
from castplan.weights.store import Kind, Weight


class ConvertedModule(nn.Module):
    """Runs the rewritten graph. Its weights keep the names they have in the original model."""

    _code: fx.GraphModule

    def __init__(
        self,
        code: fx.GraphModule,
        interface: Interface,
        weights: Sequence[Weight],
        packs: Sequence[tuple[str, nn.Module]],
        device: torch.device,
        tree: nn.Module | None = None,
    ) -> None:
        """With a `tree`, the weights go into that module, and this one sees all that it holds."""
        super().__init__()
        vars(self).update({} if tree is None else registries_of(tree))
        vars(self)["_code"] = code  # It is no submodule, so that the module tree is the original model's.
        self._interface = interface
        self._device = device
        self._layout = tuple((weight.names, weight.kind) for weight in weights)
        # Looked up on every call, because .to() and load_state_dict() may replace the tensors.
        self._state = (*map(self._add_weight, weights), *(self._add_pack(*pack) for pack in packs))
        self._flatten_recurrent()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._interface.flatten(args, kwargs)
        state = [getattr(owner, name) for owner, name in self._state]
        if torch.compiler.is_dynamo_compiling():
            keep_this_graph_in_fp32()
            return self._interface.result(self._run(state, inputs))
        with fp32_while_serving:
            return self._interface.result(self._run(state, inputs))

    def _run(self, state: Sequence[Any], inputs: Sequence[Any]) -> Any:
        if not autocast_is_on():
            return self._code.forward(*state, *inputs)
        with autocast_disabled():  # Autocast would lower the ops that the plan keeps in FP32.
            return self._code.forward(*state, *inputs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *call_of(_blank, self._interface.signature), vars(self) | {"_code": _StoredCode(self._code)}

    def __copy__(self) -> "ConvertedModule":
        vars(twin := _blank(self._interface.signature)).update(vars(self))
        return twin

    def _owner(self, path: str) -> tuple[nn.Module, str]:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in owner._modules:
                owner._modules[parent] = nn.Module()
            owner = owner._modules[parent]  # type: ignore[assignment]
        return owner, name

    def _add_weight(self, weight: Weight) -> tuple[nn.Module, str]:
        is_parameter = weight.kind is Kind.PARAMETER
        tensor: Any = nn.Parameter(weight.tensor, requires_grad=False) if is_parameter else weight.tensor
        for owner, name in map(self._owner, weight.names):
            if is_parameter:
                owner.register_parameter(name, tensor)
            else:
                owner.register_buffer(name, tensor, persistent=weight.kind is Kind.BUFFER)
        return self._owner(weight.names[0])

    def _add_pack(self, path: str, pack: nn.Module) -> tuple[nn.Module, str]:
        owner, name = self._owner(path)
        owner.add_module(name, pack)
        return pack, "packed"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = refuse_casts(fn, self._device)
        if device != self._device:
            if len(self._state) > len(self._layout):
                raise CastplanError(
                    f"This native module has weights packed for the CPU, so it cannot move to {device}. "
                    'Move the FP32 model there and convert it, or use target="generic".'
                )
            _replace_device(self._code, self._device, device)
            self._device = device
        super()._apply(cache(fn), recurse)  # With the cache, a weight that has several names is moved once.
        for (names, _), (owner, name) in zip(self._layout, self._state, strict=False):
            for other in names[1:]:
                setattr(*self._owner(other), getattr(owner, name))
        self._flatten_recurrent()
        return self

    def _flatten_recurrent(self) -> None:
        if self._device.type == "cuda":
            flatten_recurrent_weights(self._code.graph, [getattr(*place) for place in self._state[: len(self._layout)]])


class _StoredCode:
    """torch pickles a graph as source, with an import for each function. This has ours found by their kinds instead."""

    def __init__(self, code: fx.GraphModule) -> None:
        self._code = code

    def __deepcopy__(self, memo: dict[int, Any]) -> fx.GraphModule:
        return copy.deepcopy(self._code, memo)

    def __reduce__(self) -> Any:
        from_source, (body, imports) = self._code.__reduce__()
        for function in {node.target for node in self._code.graph.nodes} & KINDS.keys():
            line = f"from {function.__module__} import {function.__name__} as (\\w+)"
            imports = re.sub(line, f"\\1 = {source_of(function)}", imports)
        return from_source, (body, imports)


class Parts(NamedTuple):
    """What a converted module is made of, in the order that `new_module` takes it."""

    code: fx.GraphModule  # It takes the weights, then the prepared weights, then the inputs.
    interface: Interface
    weights: Sequence[Weight]
    packs: Sequence[tuple[str, nn.Module]]  # The prepared weights, each with its path in the module.
    device: torch.device


def parts_of(module: ConvertedModule) -> Parts:
    """The weights are those that the module holds now, and share their memory."""
    plain, prepared = module._state[: len(module._layout)], module._state[len(module._layout) :]
    weights = [
        Weight(names, getattr(owner, name).detach(), kind)
        for (names, kind), (owner, name) in zip(module._layout, plain, strict=True)
    ]
    paths = {part: path for path, part in module.named_modules()}
    packs = [(paths[pack], pack) for pack, _ in prepared]
    return Parts(module._code, module._interface, weights, packs, module._device)


def new_module(
    code: fx.GraphModule,
    interface: Interface,
    weights: Sequence[Weight],
    packs: Sequence[tuple[str, nn.Module]],
    device: torch.device,
    tree: nn.Module | None = None,
) -> ConvertedModule:
    return _class_with(interface.signature)(code, interface, weights, packs, device, tree)


def _class_with(signature: inspect.Signature) -> type[ConvertedModule]:
    """A subclass whose `forward` shows this signature to `inspect`, and so to the exporters."""

    def forward(self: ConvertedModule, *args: Any, **kwargs: Any) -> Any:
        return ConvertedModule.forward(self, *args, **kwargs)

    itself = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[itself, *signature.parameters.values()])  # type: ignore[attr-defined]
    return type(ConvertedModule.__name__, (ConvertedModule,), {"forward": forward})


@stored_as("converted module")
def _blank(signature: inspect.Signature) -> ConvertedModule:
    return object.__new__(_class_with(signature))


def compile_graph(graph: fx.Graph) -> fx.GraphModule:
    attributes = {}
    for node in graph.find_nodes(op="get_attr"):
        value = node.meta.pop(nodes.ATTRIBUTE)
        attributes[node.target] = compile_graph(value) if isinstance(value, fx.Graph) else value
    return fx.GraphModule(attributes, graph)


def _replace_device(code: fx.GraphModule, old: torch.device, new: torch.device) -> None:
    """Export writes the device into `arange`, `zeros` and their like."""

    def replaced(argument: Any) -> Any:
        is_old = isinstance(argument, torch.device) and argument in (old, torch.device(old.type))
        return new if is_old else argument

    for module in code.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                node.args = tuple(map(replaced, node.args))
                node.kwargs = {name: replaced(argument) for name, argument in node.kwargs.items()}
            module.recompile()
    code.to(new)
