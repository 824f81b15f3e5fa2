"""The private torch API that this frontend needs."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export._unlift import _get_input_guards_for_graph
from torch.export.pt2_archive._package import load_pt2
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from castplan.base.log import log
from castplan.fx.declarations import ReferencesInPlace, declarations_shown
from castplan.torchlib._compat import pytree, replaced

__all__ = ["GuardOnDataDependentSymNode", "HigherOrderOperator", "OpOverload"]

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def schema_of(node: fx.Node) -> Any:
    return node.target._schema if isinstance(node.target, OpOverload) else None


def unlifted(program: ExportedProgram) -> fx.GraphModule:
    """The program with its weights as attributes and its mutations as in-place ops."""
    with quiet():
        return program.module(check_guards=False)


def load_program(path: Path) -> ExportedProgram:
    """Unlike `torch.export.load`, this raises the real cause instead of logging it and trying an old format."""
    with quiet():
        return load_pt2(str(path)).exported_programs["model"]


def recorded_guards(program: ExportedProgram) -> list[str]:
    """Conditions that tracing relied on, as Python over `L`, the arguments by name."""
    return list(program._guards_code)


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
def free_lengths(rnns: Sequence[str]) -> Iterator[None]:
    """Only for RNNs that stay one op in the graph being made."""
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
