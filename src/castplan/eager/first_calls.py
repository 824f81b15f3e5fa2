"""Judges one call under a plan against FP32, for weights that the plan was not measured on."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError, figure, summary
from castplan.base.log import caught
from castplan.core.policy import CUSTOM_METRIC, Policy
from castplan.eager._compat import (
    can_give_real,
    drop_users_hooks,
    never_compiled,
    object_with_id,
    with_subclasses,
    without_dispatch_modes,
)
from castplan.inputs.containers import boxed, with_objects_boxed
from castplan.metrics.distances import DISTANCES
from castplan.metrics.outputs import compare
from castplan.models.python_model import preserved
from castplan.process._compat import constant_while_tracing, is_called_by_tracer, pytree
from castplan.process.state import forked
from castplan.process.tracing import wrap_graph

# The tolerance is for the samples. About one new batch in forty has an error this many times the usual one.
_ROOM_FOR_ONE_BATCH = 1.5
_MOST_FLIPPED = 0.1  # On new inputs, near ties flip some integer results under any plan.


@stored_as("served standard")
class Standard(NamedTuple):
    """How near to FP32 a first call must be."""

    metric: str
    limit: float

    @staticmethod
    def of(policy: Policy) -> "Standard":
        # A plan cannot hold a function, and one call has too few rows to show a share of them.
        if policy.metric in (CUSTOM_METRIC, "top1"):
            policy = Policy(tolerance=policy.tolerance and Policy().tolerance)
        return Standard(policy.metric, _ROOM_FOR_ONE_BATCH * policy.limit)

    def for_a_part(self) -> "Standard":
        """The plan's metric is for the whole model's outputs."""
        is_relative = self.metric not in DISTANCES or self.limit == math.inf
        return Standard("auto", self.limit if is_relative else _ROOM_FOR_ONE_BATCH * Policy().limit)

    def failure(self, reference: Any, outputs: Any) -> str | None:
        """The message for outputs that are too far from the reference."""
        error = self._error(reference, outputs)
        if error <= self.limit and error < math.inf:
            return None
        outcome = f"is {figure(error)}, above {figure(self.limit)}" if error < math.inf else "is unbounded"
        return (
            "These are not the weights that the plan was measured on, and it does not hold for them: on the first "
            f"call, the error against FP32 {outcome}. Make a plan for them with castplan.convert(model, samples)."
        )

    def _error(self, reference: Any, outputs: Any) -> float:
        comparison = compare(reference, outputs, self.metric)
        wanted, got = _tensors_in(reference), _tensors_in(outputs)
        if self.metric == "detections" or len(wanted) != len(got):
            return comparison.error
        if self.limit < math.inf and any(map(_is_another_answer, wanted, got)):
            return math.inf
        return max((output.error for output in comparison.outputs if not output.discrete), default=0.0)


def _is_another_answer(want: torch.Tensor, have: torch.Tensor) -> bool:
    if want.shape != have.shape:
        return True
    is_discrete = not (want.is_floating_point() or want.is_complex())
    return is_discrete and int((want != have).sum()) > _MOST_FLIPPED * want.numel()


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(boxed(outputs)) if isinstance(leaf, torch.Tensor)]


def _only_tensors(outputs: Any) -> Any:
    """The numbers in the outputs. A cache shows its errors in the calls that read it."""

    def kept(leaf: Any) -> Any:
        leaf = torch.tensor(leaf) if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind == "f" else leaf
        return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf if isinstance(leaf, float) else None

    return pytree.tree_map(kept, with_objects_boxed(outputs))


def rehearse(module: nn.Module, runs: Sequence[Callable[..., Any]], call: Any) -> list[Any]:
    """The outputs of each run of the call. They leave no trace on the module, its arguments or the random state.

    The user's hooks are left out, since they may collect what they see, and so are gradients, which take memory.
    """
    try:
        return [_rehearse(module, run, call, is_bare=True) for run in runs]
    except (CastplanError, torch.OutOfMemoryError):
        raise
    except Exception:  # The model is the user's code.
        caught("The model fails without its hooks or without gradients, so it is checked with them.")
    return [_rehearse(module, run, call, is_bare=False) for run in runs]


def _rehearse(module: nn.Module, run: Callable[..., Any], call: Any, is_bare: bool) -> Any:
    records_gradients = torch.is_grad_enabled() and not is_bare
    with (
        without_dispatch_modes(),  # An audit or a count of FLOPs is of the real call alone.
        never_compiled(),
        torch.inference_mode(False),
        torch.set_grad_enabled(records_gradients),
        forked(next((weight.device for weight in module.parameters()), torch.device("cpu"))),
        preserved(module),  # It puts the hooks back too.
    ):
        for part in module.modules() if is_bare else ():
            drop_users_hooks(part)
        args, kwargs = _copied(call, module)
        outputs = _only_tensors(run(*args, **kwargs))
        return pytree.tree_map_only(torch.Tensor, torch.clone, outputs)  # An output may be one of the model's buffers.


def check_before_graph(forward: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Arranges the check of a first call from code that torch.compile is tracing."""
    values = (*args, *kwargs.values())
    if can_give_real(values):
        _check_when_graph_runs(id(forward), tuple(kwargs), *values)
    else:
        forward.check_first_call(args, kwargs)


@constant_while_tracing
def _check_when_graph_runs(forward_id: int, keywords: tuple[str, ...], *values: Any) -> None:
    """torch.compile gives this the real arguments. The check waits for the graph to run, so that it breaks none."""
    forward, positional = object_with_id(forward_id), len(values) - len(keywords)
    args, kwargs = values[:positional], dict(zip(keywords, values[positional:], strict=True))

    def checked(graph: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            with with_subclasses():
                forward.check_first_call(args, kwargs)
            return graph(*inputs)

        return run

    if is_called_by_tracer():
        wrap_graph(checked)
    else:  # The compiler could not give it these arguments, and broke the graph here.
        forward.check_first_call(args, kwargs)


def _copied(arguments: Any, module: nn.Module) -> Any:
    """A call may write to its tensors, and append to its cache."""
    try:
        with _DetachedCopies():
            return copy.deepcopy(arguments, {id(part): part for part in (*module.modules(), *module.parameters())})
    except (RuntimeError, TypeError) as error:
        raise CastplanError(
            "These are not the weights that the plan was measured on, so the first call is checked against FP32, "
            f"but its arguments cannot be copied for that ({summary(error)}). Make the first call with plain tensors, "
            "or make a plan for these weights with castplan.convert(model, samples)."
        ) from error


class _DetachedCopies(torch.overrides.TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that has a gradient function."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))


def has_values(args: Any, kwargs: dict[str, Any]) -> bool:
    """A call on the meta device gives only shapes."""
    return not any(tensor.is_meta for tensor in _tensors_in((args, kwargs)))
