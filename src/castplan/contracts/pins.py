"""`keep_fp32`: pins layers of a Python model, under any autocast and through any cast."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError, did_you_mean
from castplan.contracts import regions
from castplan.contracts.bypasses import FirstCallWatch
from castplan.contracts.terms import LOW, Casts, floats_in, map_floats, widened
from castplan.contracts.widening import weights_in, with_cast_weights
from castplan.core.graph import Graph
from castplan.core.selectors import module_paths, names_op
from castplan.models.calls import ATTENTION_LAYER, op_name
from castplan.models.overrides import MODULE_LOAD, Override
from castplan.models.python_model import class_names
from castplan.models.selectors import Selectors, as_text
from castplan.models.sharding import is_sharded, weights_of_this_call
from castplan.process._compat import MODULE_CAST, MODULE_REPLICATE, autocast_is_on, body_of, operator_names
from castplan.process.tracing import only_inlined

# Their fused paths compute without calling their children, unless one of those has a hook.
_FUSED = nn.TransformerEncoderLayer


class Pins:
    """What `keep_fp32` returns. `remove()` undoes it, and so does leaving a `with` block."""

    def __init__(self, selected: Sequence[str], parts: Sequence[Any]) -> None:
        self.selected = tuple(selected)
        self._parts = list(parts)

    def remove(self) -> None:
        while self._parts:
            self._parts.pop().remove()

    def __enter__(self) -> "Pins":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Pins: {', '.join(path or 'the model' for path in self.selected)}>"


def keep_fp32(model: nn.Module, *selectors: Selectors) -> Pins:
    """Make some layers of the model compute in FP32, under `torch.autocast`, `.half()` and `convert` alike.

    Args:
        model: It is changed in place. Its class and its `state_dict` keys stay as they are.
        selectors: Module paths or globs, module classes or instances, or op names such as "aten::softmax".

    Beside other tools:
        - `.half()` and `.bfloat16()` leave the layer's weights FP32, tied ones too, and its results are cast.
        - FSDP's `param_dtype` is refused. Shard the layer by itself first, with only an `output_dtype`.
        - A pin, like a contract, turns `torch.compile`'s `backward_pass_autocast` from its default to "off".
        - `torch.jit.trace` records casts. Inside a region the layer's matmuls then run in float64, which autocast
          leaves alone.
        - `torch.jit.script` and `nn.DataParallel` raise, and so does a pinned layer whose weights are read although
          it is never called.
    """
    if not isinstance(model, nn.Module) or not selectors:
        raise CastplanError('keep_fp32 takes a model and what to pin in it, as in keep_fp32(model, "head").')
    texts = [text for selector in selectors for text in as_text("keep_fp32", selector, model)]
    ops = {name: text for text in texts if "::" in text for name in _operators_named(text)}
    outline = Graph((), (), (), class_names(model))
    paths = sorted({path for text in texts if "::" not in text for path in module_paths(outline, "keep_fp32", text)})
    modules = {module: path for selected in paths for path, module in _runners(model, selected)}
    for module, path in {model: "", **modules}.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise CastplanError(
                f"keep_fp32: {path or 'the model'} is TorchScript, which cannot be changed. Pin the Python module "
                "before you trace it, or pass keep_fp32= to castplan.convert."
            )
    _refuse_bare_weights(model, paths)

    parts: list[Any] = [_PinnedOps(model, ops), _NoScripting(model, ""), _NoReplicas(model)] if ops else []
    fused = {inner for layer in model.modules() if isinstance(layer, _FUSED) for inner in layer.modules()}
    for module, path in modules.items():
        parts += [_Pinned(module, path, keeper := _KeptWeights(module)), keeper, _NoScripting(module, path)]
        parts += [_Assigning(module, keeper), _NoReplicas(module)]
        if module in fused:
            parts.append(module.register_forward_pre_hook(_stay_unfused))
    for module, path in _sharers(model, modules):
        parts += [_Sharing(module, path, keeper := _KeptWeights(module)), keeper]
    weighted = {module: path for module, path in modules.items() if weights_in(module)}
    if weighted and model not in modules and _has_forward(model):
        parts += [FirstCallWatch(model, weighted), _NoScripting(model, min(weighted.values()))]
    return Pins([*paths, *sorted(set(ops.values()))], parts)


def pinned_modules(model: nn.Module) -> Iterator[nn.Module]:
    return filter(_Pinned.is_on, model.modules())


@contextmanager
def pins_lifted(model: nn.Module) -> Iterator[list[str]]:
    """For a frontend that scripts the model: yields the pins as selectors, which the frontend must then obey."""
    selectors, lifted = [], []
    for path, module in model.named_modules():
        current = vars(module).get("forward")
        while isinstance(current, Override):
            selectors += [path] if isinstance(current, _Pinned) else sorted(set(getattr(current, "ops", {}).values()))
            current = current.previous
        if _NoScripting.is_on(module):
            lifted += [(module, name, vars(module).pop(name)) for name in (Override.method, _NoScripting.method)]
    try:
        yield selectors
    finally:
        for module, name, override in lifted:
            vars(module)[name] = override


def _operators_named(selector: str) -> list[str]:
    known = operator_names()
    found = [name for name in known if names_op(selector, name)]
    if not found:
        raise CastplanError(f'keep_fp32: "{selector}" matches no registered operator.{did_you_mean(selector, known)}')
    return found


def _runners(model: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules whose forward does this module's work."""
    module, parent = model.get_submodule(path), path.rpartition(".")[0]
    if isinstance(model.get_submodule(parent), nn.MultiheadAttention):  # It never calls its projection.
        yield parent, model.get_submodule(parent)
    elif not _has_forward(module):
        for name, _ in module.named_children():
            yield from _runners(model, f"{path}.{name}".lstrip("."))
    else:
        yield path, module


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _refuse_bare_weights(model: nn.Module, paths: Sequence[str]) -> None:
    """A module with no forward, such as an `nn.ParameterList`, is held only by a pin on a module around it."""
    called = tuple(f"{path}.".lstrip(".") for path in paths if _has_forward(model.get_submodule(path)))
    for path in paths:
        module = model.get_submodule(path)
        if not f"{path}.".startswith(called) and next(module.parameters(recurse=False), None) is not None:
            raise CastplanError(
                f'keep_fp32 cannot hold "{path}", which has weights but no forward. Pin the module that reads them.'
            )


def _sharers(model: nn.Module, pinned: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """The other modules that own a pinned weight, as a table does that is tied to a pinned head."""
    inside = {part for module in pinned for part in module.modules()}
    weights = {weight for part in inside for weight in part.parameters(recurse=False)}
    for path, module in model.named_modules():
        if module not in inside and not weights.isdisjoint(module.parameters(recurse=False)):
            yield module, path


@stored_as("pinned hook")
class _StayUnfused:
    """A hook that does nothing. Its presence alone keeps a layer off its fused path."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        pass


_stay_unfused = _StayUnfused()  # Released pickles name it.


def _run_in_fp32(name: str, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    casts = Casts()
    args, kwargs = map_floats(lambda x: casts.to(x, torch.float32) if x.dtype in LOW else x, (args, kwargs))
    result = regions.run_region(regions.PINNED, name, body, args, kwargs)
    casts.write_back()
    return result


@stored_as("pinned weights")
class _KeptWeights(Override):
    """`.half()` and `.to()` arrive here. The weights may move, but stay FP32."""

    method = MODULE_CAST
    model_dtype: torch.dtype | None = None  # What the rest of the model was cast to, if that is low.
    were_fp32 = False  # Whether all the weights were FP32 when they were pinned, so that a low one has lost digits.

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.were_fp32 = all(weight.dtype not in LOW for weight in module.parameters())

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def kept(tensor: torch.Tensor) -> torch.Tensor:
            converted = convert(tensor)
            return (
                tensor.to(converted.device) if tensor.dtype == torch.float32 and converted.dtype in LOW else converted
            )

        device = next((weight.device for weight in self.module.parameters()), None)
        dtype = convert(torch.empty(0, dtype=self.model_dtype or torch.float32, device=device)).dtype
        self.model_dtype = dtype if dtype in LOW else None
        return self.__wrapped__(kept, recurse)


@stored_as("pinned loading")
class _Assigning(Override):
    """A low checkpoint that is assigned to the layer has no more digits to lose."""

    method = MODULE_LOAD

    def __init__(self, module: nn.Module, keeper: _KeptWeights) -> None:
        super().__init__(module)
        self.keeper = keeper

    def __call__(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        if metadata.get("assign_to_params_buffers"):
            own = (value for name, value in state.items() if name.startswith(prefix))
            self.keeper.were_fp32 &= all(tensor.dtype not in LOW for tensor in floats_in(list(own)))
        self.__wrapped__(state, prefix, metadata, *rest)


@stored_as("pinned sharer")
class _Sharing(Override):
    """Its weight stays FP32 for a pinned layer's sake, so in a cast model it must compute in FP32 too."""

    def __init__(self, module: nn.Module, path: str, keeper: _KeptWeights) -> None:
        super().__init__(module)
        self.path, self.keeper = path, keeper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.keeper.model_dtype is None:
            return self.__wrapped__(*args, **kwargs)
        return _for_a_cast_model(_run_in_fp32(self.path, self.__wrapped__, args, kwargs), self.keeper.model_dtype)


def _for_a_cast_model(result: Any, low: torch.dtype | None) -> Any:
    if low is None or autocast_is_on() or regions.is_inside_region():
        return result
    # The rest of a cast model accepts nothing else.
    return map_floats(lambda tensor: tensor.to(low) if tensor.dtype == torch.float32 else tensor, result)


@stored_as("pinned layer")
class _Pinned(Override):
    def __init__(self, module: nn.Module, path: str, keeper: _KeptWeights) -> None:
        super().__init__(module)
        self.path, self.keeper = path, keeper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        low = next((weight.dtype for weight in weights_in(self.module) if weight.dtype in LOW), None)
        if self.keeper.were_fp32 and (low is not None or is_sharded(self.module)):
            self._refuse_rounded_weights()
        if low is None:
            result = _run_in_fp32(self.path, self.__wrapped__, args, kwargs)
        else:
            with with_cast_weights(self.module, widened) as twin:
                result = _run_in_fp32(self.path, twin.forward, args, kwargs)
        return _for_a_cast_model(result, low or self.keeper.model_dtype)

    def _refuse_rounded_weights(self) -> None:
        """FSDP gives a module low weights for each call, without any cast that could be intercepted."""
        for weight in weights_of_this_call(self.module):
            if weight.dtype in LOW:
                raise CastplanError(
                    f"keep_fp32 pins {self.path or 'the model'}, but its weights have been rounded to {weight.dtype}. "
                    "Cast the whole model, not a part of the pinned layer. Under FSDP, shard that layer by itself "
                    "first, with a policy that has no param_dtype, and the model's dtype as its output_dtype."
                )


@stored_as("pinned ops")
class _PinnedOps(Override):
    def __init__(self, module: nn.Module, ops: dict[str, str]) -> None:
        super().__init__(module)
        self.ops = ops  # Each operator, with the selector that chose it.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _OpsInFp32(self.ops):
            return self.__wrapped__(*args, **kwargs)


class _OpsInFp32(TorchFunctionMode):
    def __init__(self, ops: dict[str, str]) -> None:
        super().__init__()
        self.ops = ops

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is ATTENTION_LAYER and not torch.compiler.is_dynamo_compiling():
            with self:
                return body_of(function)(*args, **(kwargs or {}))
        if selector := self.ops.get(op_name(function)):
            return _run_in_fp32(selector, function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


@stored_as("pinned replicating")
class _NoReplicas(Override):
    """A replica would run the original's weights."""

    method = MODULE_REPLICATE

    def __call__(self) -> None:
        raise CastplanError("A keep_fp32 pin cannot follow nn.DataParallel's copies. Use DistributedDataParallel.")


@stored_as("pinned scripting")
class _NoScripting(Override):
    method = "__prepare_scriptable__"

    def __init__(self, module: nn.Module, path: str) -> None:
        super().__init__(module)
        self.path = path

    def __call__(self) -> None:
        raise CastplanError(
            f"torch.jit.script cannot keep the keep_fp32 pin on {self.path or 'the model'}. Use torch.jit.trace, or "
            'castplan.convert(model, samples).save("model.pt").'
        )
