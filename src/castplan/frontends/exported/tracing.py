"""Calls torch.export, keeping as many sizes free as it allows."""

from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import torch
import torch.fx.config
from torch import nn
from torch.export import Dim, ExportedProgram

from castplan.base.errors import CaptureError, summary
from castplan.base.log import caught, log
from castplan.frontends import huggingface
from castplan.frontends.eager_runs import run_eagerly
from castplan.fx._compat import GuardOnDataDependentSymNode, tracing
from castplan.fx.calling import free_sizes, interface_of, lower_bounds
from castplan.torchlib._compat import replaced
from castplan.torchlib.interface import Interface
from castplan.torchlib.python_model import preserved, signature_of, user_line
from castplan.torchlib.samples import Batch
from castplan.torchlib.sizes import Sizes


@dataclass(frozen=True)
class Trace:
    exported: ExportedProgram
    interface: Interface
    note: str = ""


def trace(
    model: nn.Module, example: Batch, device: torch.device, dynamic_shapes: Any = None, fix_ones: bool = False
) -> Trace:
    is_default = dynamic_shapes is None
    # Each attempt says whether sizes are free, and whether a size of 1 is free too.
    attempts = [(True, False)] if fix_ones else [(True, True), (True, False)]
    if is_default:
        attempts.append((False, False))
    failure: Exception | None = None
    for is_dynamic, size_one_is_free in attempts:
        batch = example.map(torch.clone)
        log.info("Exporting the model (free sizes: %s, sizes of 1 too: %s).", is_dynamic, size_one_is_free)
        # A trace that is made only for its guards saves the time of recording source lines.
        source_lines = replaced(torch.fx.config, "do_not_emit_stack_traces", fix_ones)
        try:
            with preserved(model), tracing(size_one_is_free, for_file=False), source_lines:
                _spell_out_keywords(model, batch)
                _freeze_inference_tensors(model)
                shapes = free_sizes(model, batch) if is_default else _with_decoder_sizes(dynamic_shapes, batch)
                exported = torch.export.export(
                    model, *batch, dynamic_shapes=shapes if is_dynamic else None, strict=False
                )
        except Exception as error:  # Export runs the user's code.
            caught("This attempt to export the model failed.")
            failure = error
            continue
        interface = interface_of(exported, signature_of(model))
        if is_default and not size_one_is_free:
            interface = replace(interface, sizes=Sizes(interface.sizes.conditions + lower_bounds(exported)))
        if failure and not is_dynamic:
            note = f"All sizes are fixed: export failed with free ones ({summary(failure)})."
            return Trace(exported, interface, note)
        return Trace(exported, interface)

    assert failure is not None
    run_eagerly(model, example, device, model.parameters())  # If the samples are to blame, this says so.
    raise CaptureError(_explain(failure, is_default)) from failure


def _spell_out_keywords(model: nn.Module, example: Batch) -> None:
    """Export cannot give free sizes to arguments that land in `**kwargs`, so show it named ones instead."""
    signature = signature_of(model)
    extra = [name for name in example.kwargs if name not in signature.parameters]
    if extra:
        named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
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


def _explain(failure: Exception, default_shapes: bool) -> str:
    if isinstance(failure, GuardOnDataDependentSymNode):
        cause = "its Python code depends on a tensor's values"
        remedy = "Write that step with torch.cond, torch.while_loop or torch.where."
    else:
        cause = summary(failure)
        remedy = (
            "Rewrite that step with torch operations on tensors, or register it with torch.library.custom_op "
            "and give it a fake kernel, or give it a castplan.contract with reference=. Inputs and outputs must "
            "be tensors in tuples, lists, dicts or classes registered with torch.export.register_dataclass."
            if default_shapes
            else "Check dynamic_shapes against the model's arguments, or leave it out to keep every size free."
        )
    return f"torch.export cannot capture this model: {cause}.{user_line(failure)}\n{remedy}"
