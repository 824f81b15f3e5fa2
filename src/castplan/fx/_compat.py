"""The private torch API that exporting a graph and reading one need."""

import copy
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import lru_cache, partial
from io import StringIO
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export._unlift import _get_input_guards_for_graph
from torch.export.exported_program import _convert_guards_to_code
from torch.export.pt2_archive._package import load_pt2
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.functions import Mod, PythonMod

from castplan.base.log import caught, log
from castplan.fx.declarations import ReferencesInPlace, declarations_shown
from castplan.fx.names import spellable
from castplan.process._compat import pytree, replaced

__all__ = ["GuardOnDataDependentSymNode", "HigherOrderOperator", "OpOverload"]

unrecorded = disable_proxy_modes_tracing
may_hook_saved_tensors = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_EXTREME_SIZES = (sympy.Integer(2), sympy.Integer(1 << 40))


def schema_of(node: fx.Node) -> Any:
    return node.target._schema if isinstance(node.target, OpOverload) else None


def unlifted(program: ExportedProgram) -> tuple[fx.GraphModule, dict[str, str]]:
    """The program with its weights as attributes and its mutations as in-place ops.

    Also gives the real name of each attribute that had to get another.
    """
    names = spellable([*program.state_dict, *program.constants])
    with quiet():
        module = (_with_weights_renamed(program, names) if names else program).module(check_guards=False)
    return module, {new: old for old, new in names.items()}


def _with_weights_renamed(program: ExportedProgram, names: dict[str, str]) -> ExportedProgram:
    renamed = copy.copy(program)
    renamed._state_dict = {names.get(name, name): tensor for name, tensor in program.state_dict.items()}
    renamed._constants = {names.get(name, name): tensor for name, tensor in program.constants.items()}
    renamed._graph_signature = signature = copy.deepcopy(program.graph_signature)
    specs: list[Any] = [*signature.input_specs, *signature.output_specs]
    for spec in specs:
        spec.target = names.get(spec.target, spec.target)
    return renamed


def load_program(path: Path) -> ExportedProgram:
    """Unlike `torch.export.load`, this raises the real cause instead of logging it and trying an old format."""
    with quiet():
        return load_pt2(str(path)).exported_programs["model"]


def recorded_guards(program: ExportedProgram) -> list[str]:
    """Conditions that tracing relied on, as Python over `L`, the arguments by name."""
    return list(program._guards_code)


def current_guards(program: ExportedProgram) -> list[str]:
    """Like `recorded_guards`, but with those that later passes over the program relied on."""
    return _convert_guards_to_code(program.graph_module)


def set_guards(program: ExportedProgram, guards: list[str]) -> None:
    """The stock loader checks these on every call."""
    program._guards_code = guards


def shape_guards(program: ExportedProgram, placeholders: Sequence[fx.Node]) -> list[str]:
    """The fixed, equal and bounded sizes of these placeholders, as Python over `L`, a list of them."""
    paths: Any = [(pytree.SequenceKey(index),) for index in range(len(placeholders))]
    return _get_input_guards_for_graph(list(placeholders), program.range_constraints, paths)


@contextmanager
def tracing(size_one_is_free: bool, for_file: bool = True) -> Iterator[None]:
    declarations = ReferencesInPlace() if for_file else declarations_shown()
    ones = shape_config.patch(backed_size_oblivious=size_one_is_free)  # type: ignore[attr-defined]
    with quiet(), torch.fx.traceback.preserve_node_meta(), declarations, ones, free_lengths(_RNNS):
        yield


@contextmanager
def size_thresholds(take: Callable[[FrameType, bool], bool | None]) -> Iterator[None]:
    """Asks `take` about each `if` that compares free sizes with a threshold above 2, with the answer for the example.

    If it gives None, tracing records a guard as usual. Any other answer is used without a guard.
    """
    usual, thread = torch.SymBool.__bool__, threading.current_thread()

    def decide(condition: torch.SymBool) -> bool:
        expression, hint = condition.node.expr, condition.node.hint
        is_threshold = threading.current_thread() is thread and hint is not None and _is_threshold(expression)
        answer = take(sys._getframe(1), bool(hint)) if is_threshold else None
        return usual(condition) if answer is None else answer

    with replaced(torch.SymBool, "__bool__", decide):
        yield


@lru_cache(maxsize=1024)
def _is_threshold(expression: Any) -> bool:
    if not isinstance(expression, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge) or expression.has(Mod, PythonMod):
        return False
    try:
        small, large = (expression.xreplace(dict.fromkeys(expression.free_symbols, size)) for size in _EXTREME_SIZES)
    except ZeroDivisionError:
        caught("A comparison of sizes divides by their difference, so it is no threshold.")
        return False
    return small != large


def recorded_tensors() -> Any:
    """While export traces: a mapping whose keys are the tensors that stand for nodes of its graph. Otherwise None."""
    proxies = get_proxy_mode()
    return None if proxies is None else proxies.tracer.tensor_tracker


@contextmanager
def free_lengths(rnns: Sequence[str]) -> Iterator[None]:
    """Keeps export from fixing the lengths of these RNNs. Each must stay one op in the graph being made."""
    with ExitStack() as stack:
        for name in rnns:
            stack.enter_context(_shapes_only(getattr(torch.ops.aten, name).input))
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Export prints partial graphs and logs tracebacks for failures that castplan explains or retries."""
    level = logging.root.manager.disable
    try:
        # Loggers ask their manager whether logging is disabled. With a copy from before, castplan's is still heard.
        with replaced(log, "manager", copy.copy(log.manager)), warnings.catch_warnings(), redirect_stderr(StringIO()):
            logging.disable(logging.CRITICAL)
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextmanager
def _shapes_only(rnn: OpOverload) -> Iterator[None]:
    """Export finds an RNN's output shape by unrolling it, which fixes its length. State the shape instead.

    The graph holds the RNN as one op either way.
    """
    # Fake tensors look in the table of decompositions once the op is kept whole.
    places: list[Any] = [(rnn.py_kernels, torch._C.DispatchKey.CompositeImplicitAutograd), (decomposition_table, rnn)]
    with ExitStack() as undo:
        undo.callback(rnn._dispatch_cache.clear)
        for table, key in places:
            undo.callback(partial(table.update, {key: table[key]}) if key in table else partial(table.pop, key))
            table[key] = _rnn_shapes
        rnn._dispatch_cache.clear()
        yield


def _rnn_shapes(sequence: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, _batch_first = options
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    output = sequence.new_empty((*sequence.shape[:2], width))
    return (output, *(state.new_empty(state.shape) for state in states))


def symbols_in(size: int | torch.SymInt) -> set[Any]:
    """The free sizes that this one depends on. Asking adds no guard."""
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
