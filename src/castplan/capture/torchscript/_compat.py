"""The private torch API that this frontend needs. TorchScript's IR has no public types, hence `Any`."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import nn

Graph: TypeAlias = Any
Block: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any
Object: TypeAlias = Any

PROBE = "castplan::probe"
TENSOR: Any = torch._C.TensorType.get()

_listening = threading.local()


@contextmanager
def undeprecated() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def unoptimised() -> Any:
    """The optimiser may move casts, and probes must see the graph as it is."""
    return torch.jit.optimized_execution(False)


def method_names(module: Any) -> list[str]:
    return list(module._c._method_names())


def frozen(module: Any) -> Object:
    """A copy with its methods inlined and its weights as constants. It shares tensors with the original."""
    shallow = module._c.__copy__()
    if shallow.hasattr("training"):
        shallow.setattr("training", False)  # A wrapper around a model in eval mode still says True.
    others = [name for name in method_names(module) if name != "forward"]
    return torch._C._freeze_module(shallow, others, preserveParameters=False)


def methods_of(module: Object) -> dict[str, Any]:
    return {name: module._get_method(name) for name in module._method_names()}


def inlined(method: Any) -> Graph:
    """torch inlines one level only of a method that first ran with optimisation off."""
    graph, before = method.inlined_graph, None
    while calls := graph.findAllNodes("prim::CallMethod") + graph.findAllNodes("prim::CallFunction"):
        remaining = [call.output().unique() for call in calls]
        if remaining == before:
            break  # These are calls of an interface or of C++, which have no graph.
        before = remaining
        torch._C._jit_pass_inline(graph)
    return graph


def class_name(module: Any) -> str:
    parts = module._c._type().qualified_name().split(".")
    return ".".join(part for part in parts[1:] if not part.startswith("___torch_mangle"))


def attach(module: Object, name: str, weights: nn.Module) -> None:
    with undeprecated():
        scripted = torch.jit._recursive.create_script_module(weights, lambda _: (), share_types=False)._c
    module._register_attribute(name, scripted._type(), scripted)


def child_of(owner: nn.Module, name: str) -> Any:
    """The submodule of this name, which is added if there is none."""
    return owner._modules.setdefault(name, nn.Module())


def type_of(attribute: Any) -> Any:
    return TENSOR if isinstance(attribute, torch.Tensor) else attribute._type()


def wrapped(module: Object) -> torch.jit.ScriptModule:
    return torch.jit._recursive.wrap_cpp_module(module)


def unwrapped(module: Any) -> Object:
    return module._c


def is_module(value: Any) -> bool:
    return isinstance(value, torch._C.ScriptModule)


def function_of(graph: Graph) -> Callable[..., Any]:
    return torch._C._create_function_from_graph("trial", graph)  # type: ignore[attr-defined]


def tuple_type(values: Sequence[Value]) -> Any:
    return torch._C.TupleType([value.type() for value in values])


def remove_dead_code(graph: Graph) -> None:
    torch._C._jit_pass_dce(graph)  # type: ignore[attr-defined]


def schema_of(node: Node) -> Any:
    """The node's schema. Structural nodes have none, nor have those that take any number of arguments."""
    return _parsed(node.schema())


@cache
def _parsed(schema: str) -> Any:
    return None if schema == "(no schema)" or "..." in schema else torch._C.parse_schema(schema)


@cache
def _probe_library() -> Any:
    library = torch.library.Library("castplan", "FRAGMENT")
    library.define("probe(int number, Any value) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("probe", _notify, "CompositeImplicitAutograd")
    return library


def _notify(number: int, value: Any) -> None:
    try:
        _listening.listeners[number](value)
    except BaseException as error:  # TorchScript would turn Ctrl-C into a RuntimeError.
        _listening.error = error
        raise


def register_probe() -> None:
    _probe_library()


@contextmanager
def listening(listeners: Sequence[Callable[[Any], None]]) -> Iterator[None]:
    """Probe number n calls `listeners[n]` while this thread runs a graph."""
    _listening.listeners, _listening.error = listeners, None
    try:
        yield
    except Exception:  # The runtime wraps a listener's error in one of its own.
        if _listening.error is not None:
            raise _listening.error from None
        raise
    finally:
        _listening.listeners = _listening.error = None
