"""Reaches the graph that `torch.compile` is tracing, through its private classes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from castplan.process._compat import constant_while_tracing, graph_being_traced, version_of
from castplan.process.tf32 import fp32_while_serving

Function = TypeVar("Function", bound=Callable[..., Any])

_COPY = "castplan_copy"


class _Copy(NamedTuple):
    """What a node's FP32 tensor was widened from. It holds names, since graphs and their notes get copied."""

    dtype: str
    source: str = ""  # It is empty for a view of a copy.
    users: frozenset[str] = frozenset()  # Those that it had when it was equal to its source.


def note_copy(tensor: torch.Tensor, source: torch.Tensor) -> None:
    _note_copy()


def note_view(tensor: torch.Tensor, source: torch.Tensor) -> None:
    _note_view()


def is_copy(tensor: torch.Tensor) -> bool:
    return _source_dtype() != ""


def is_untouched_copy(tensor: Any) -> bool:
    """True if nothing can have changed it, or taken a view of it."""
    return isinstance(tensor, torch.Tensor) and _is_untouched()


def writes_to(tensor: torch.Tensor) -> int:
    """It grows with each change in place that has been traced."""
    return _writes()


def cast_back(tensor: torch.Tensor) -> torch.Tensor:
    low = tensor.to(getattr(torch, _source_dtype()))
    _skip_the_copy()
    return low


def _node(variable: str) -> fx.Node:
    """A tensor that is passed to a constant function is computed. So these find theirs among the caller's variables."""
    return graph_being_traced().current_tx.symbolic_locals[variable].as_proxy().node


@constant_while_tracing
def _note_copy() -> None:
    node, source = _node("tensor"), _node("source")
    dtype = str(source.meta["example_value"].dtype).removeprefix("torch.")
    name = source.name if source.graph is node.graph else ""
    node.meta[_COPY] = _Copy(dtype, name, frozenset(user.name for user in node.users))


@constant_while_tracing
def _note_view() -> None:
    _node("tensor").meta.setdefault(_COPY, _Copy(_node("source").meta[_COPY].dtype))


@constant_while_tracing
def _source_dtype() -> str:
    return _node("tensor").meta.get(_COPY, _Copy("")).dtype


@constant_while_tracing
def _writes() -> int:
    return version_of(_node("tensor").meta["example_value"])


@constant_while_tracing
def _is_untouched() -> bool:
    return _source_of(_node("tensor")) is not None


@constant_while_tracing
def _skip_the_copy() -> None:
    node, cast = _node("tensor"), _node("low")
    if cast.graph is node.graph and (source := _source_of(node, cast)):
        cast.replace_input_with(node, source)


def _source_of(node: fx.Node, but_for: fx.Node | None = None) -> fx.Node | None:
    copy = node.meta.get(_COPY)
    if copy is None or not copy.source or node.graph is not graph_being_traced().graph:
        return None
    if any(user is not but_for and user.name not in copy.users and user.target != "size" for user in node.users):
        return None
    return next((earlier for earlier in reversed(node.graph.nodes) if earlier.name == copy.source), None)


@constant_while_tracing
def keep_this_graph_in_fp32() -> None:
    """The graph runs with TF32 off, as its plan was measured."""
    if not torch.compiler.is_exporting():
        wrap_graph(_without_tf32)


def _without_tf32(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with fp32_while_serving:
            return graph(*args)

    return run


@contextmanager
def traceable_autocast_off() -> Iterator[None]:
    """Turns autocast off in a form that torch.compile can trace."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def only_inlined(function: Function) -> Function:
    """The compiler may trace it as a part of its caller, but never compiles it or its callees by themselves.

    After a graph break it would compile a mode's handler for one torch function, and reuse that for others.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler cannot follow a mode into this method, which `nn.MultiheadAttention` calls."""
    return torch.unflatten if function is torch.Tensor.unflatten else function


def wrap_graph(wrap: Callable[[Any], Any]) -> None:
    """After a graph break, a mode that is traced into a graph is still on the stack, and sees its kernels again."""
    graph = graph_being_traced()
    wraps = vars(graph).setdefault("castplan_wraps", set())
    if wrap not in wraps:
        wraps.add(wrap)
        build = graph.call_user_compiler
        graph.call_user_compiler = lambda *args, **kwargs: wrap(build(*args, **kwargs))
