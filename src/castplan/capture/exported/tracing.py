"""Calls torch.export, keeping as many sizes free as it allows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.fx.config
from torch import nn
from torch.export import Dim, ExportedProgram

from castplan.base.errors import CaptureError, summary
from castplan.base.log import caught, log
from castplan.capture import huggingface
from castplan.capture.eager_runs import run_eagerly
from castplan.capture.exported.gradients import GradientsTraced
from castplan.capture.exported.value_reads import Site, ValueReads
from castplan.capture.exported.vision import traceable_torchvision
from castplan.fx._compat import GuardOnDataDependentSymNode, size_thresholds, tracing
from castplan.fx.calling import free_sizes, interface_of, lower_bounds
from castplan.inputs.containers import boxed, unboxed
from castplan.inputs.interface import Interface
from castplan.inputs.samples import Batch
from castplan.inputs.sizes import Sizes
from castplan.models.python_model import is_library_file, preserved, signature_of, user_line
from castplan.process._compat import leaving_no_buffer_hooks, replaced

_MOST_FLIPS = 256  # A forced branch may be the condition of a loop.


@dataclass(frozen=True)
class Trace:
    exported: ExportedProgram
    interface: Interface
    attempt: "Attempt"
    value_reads: Collection[Site]  # Where the model read a tensor's values.
    calls: Collection[Site]  # Where its own code called torch.
    size_branches: Collection[Site]  # Where it compared a free size with a threshold, which left a guard.
    unguarded: Mapping[Site, bool]
    note: str = ""


class Attempt(NamedTuple):
    sizes_are_free: bool
    size_one_is_free: bool


def trace(
    model: nn.Module,
    example: Batch,
    device: torch.device,
    dynamic_shapes: Any = None,
    fix_ones: bool = False,
    unguarded: Mapping[Site, bool] | None = None,
) -> Trace:
    """A branch on a size at one of the `unguarded` sites leaves no guard."""
    is_default = dynamic_shapes is None
    attempts = [Attempt(True, False)] if fix_ones else [Attempt(True, True), Attempt(True, False)]
    if is_default:
        attempts.append(Attempt(False, False))
    failure: BaseException | None = None
    for attempt in attempts:
        try:
            # A trace that is made only for its guards saves the time of recording source lines.
            with replaced(torch.fx.config, "do_not_emit_stack_traces", fix_ones):
                traced = trace_once(model, example, attempt, dynamic_shapes, unguarded or {})
        except _ExportFailure as error:
            caught("This attempt to export the model failed.")
            failure = error.__cause__
            continue
        if failure and not attempt.sizes_are_free:
            return replace(traced, note=f"All sizes are fixed: export failed with free ones ({summary(failure)}).")
        return traced

    assert failure is not None
    run_eagerly(model, example, device, model.parameters())  # If the samples are to blame, this says so.
    raise CaptureError(_explain(failure, is_default)) from failure


class _ExportFailure(CaptureError):
    pass


def trace_once(
    model: nn.Module, example: Batch, attempt: Attempt, dynamic_shapes: Any, unguarded: Mapping[Site, bool]
) -> Trace:
    """An unguarded branch that maps to True is sent the other way."""
    log.info("Exporting the model (free sizes: %s, sizes of 1 too: %s).", *attempt)
    batch, reads, branches = example.map(torch.clone), ValueReads(), _SizeBranches(unguarded)
    try:
        with preserved(model), tracing(attempt.size_one_is_free, for_file=False), reads, size_thresholds(branches.take):
            _spell_out_keywords(model, batch)
            _freeze_inference_tensors(model)
            _open_boxes(model)
            shapes = free_sizes(model, batch) if dynamic_shapes is None else _with_decoder_sizes(dynamic_shapes, batch)
            with GradientsTraced(), traceable_torchvision(), leaving_no_buffer_hooks():
                exported = torch.export.export(
                    model, *batch, dynamic_shapes=shapes if attempt.sizes_are_free else None, strict=False
                )
    except Exception as error:  # Export runs the user's code.
        raise _ExportFailure(summary(error)) from error
    interface = interface_of(exported, signature_of(model))
    if not attempt.size_one_is_free:
        interface = replace(interface, sizes=Sizes(interface.sizes.conditions + lower_bounds(exported)))
    return Trace(exported, interface, attempt, reads.answers.keys(), reads.calls, branches.guarded, unguarded)


class _SizeBranches:
    def __init__(self, unguarded: Mapping[Site, bool]) -> None:
        self.guarded: list[Site] = []
        self._unguarded, self._flips = unguarded, 0

    def take(self, frame: FrameType, usual: bool) -> bool | None:
        site = Site.of(frame)
        if site not in self._unguarded:
            if site not in self.guarded and not is_library_file(site.filename):
                self.guarded.append(site)
            return None
        self._flips += self._unguarded[site]
        if self._flips > _MOST_FLIPS:
            raise RuntimeError(f"The loop at {site} does not end.")
        return usual != self._unguarded[site]


def _open_boxes(model: nn.Module) -> None:
    """The model sees its own containers, and export sees ones that it knows. `preserved` removes the hooks."""
    model.register_forward_pre_hook(lambda _, args, kwargs: unboxed((args, kwargs)), prepend=True, with_kwargs=True)
    model.register_forward_hook(lambda _, args, outputs: boxed(outputs))


def _spell_out_keywords(model: nn.Module, example: Batch) -> None:
    """Export cannot give free sizes to arguments that land in `**kwargs`, so show it named ones instead."""
    signature = signature_of(model)
    extra = [name for name in example.kwargs if name not in signature.parameters]
    if extra:
        named = [
            parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ]
        forward: Any = partial(model.forward)
        forward.__signature__ = Signature([*named, *(Parameter(name, Parameter.KEYWORD_ONLY) for name in extra)])
        vars(model)["forward"] = forward  # `preserved` removes it again.


def _freeze_inference_tensors(model: nn.Module) -> None:
    """Export fails on parameters that were made under `inference_mode` and ask for gradients."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_inference():  # `preserved` puts the original back.
                module.register_parameter(name, nn.Parameter(weight.detach(), requires_grad=False))


def _with_decoder_sizes(dynamic_shapes: Any, example: Batch) -> Any:
    """The user cannot be expected to describe an argument that castplan added."""
    if isinstance(dynamic_shapes, dict) and huggingface.DECODER_INPUT in example.kwargs:
        return {huggingface.DECODER_INPUT: (Dim.AUTO, Dim.AUTO)} | dynamic_shapes
    return dynamic_shapes


def _explain(failure: BaseException, default_shapes: bool) -> str:
    if isinstance(failure, GuardOnDataDependentSymNode):
        cause = "its Python code depends on a tensor's values"
        remedy = "Write that step with torch.cond, torch.while_loop or torch.where."
    else:
        cause = summary(failure)
        remedy = (
            "Rewrite that step with torch operations on tensors, or register it with torch.library.custom_op "
            "and give it a fake kernel, or give it a castplan.contract with reference=. Inputs and outputs must "
            "be tensors in tuples, lists, mappings or dataclasses."
            if default_shapes
            else "Check dynamic_shapes against the model's arguments, or leave it out to keep every size free."
        )
    return f"torch.export cannot capture this model: {cause}.{user_line(failure)}\n{remedy}"
