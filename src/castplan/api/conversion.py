"""`convert`, from top to bottom."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.measured import MeasuredModel
from castplan.api.options import (
    DEFAULT_GRADIENT_TOLERANCE,
    DEFAULT_TOLERANCE,
    check_onnx_target,
    policy_from,
)
from castplan.api.request import Request
from castplan.api.result import Conversion, described, result_of
from castplan.base.files import PathLike
from castplan.base.progress import Progress
from castplan.base.scratch import needing_temporary_room
from castplan.base.sizes import bytes_in
from castplan.capture.generation.capture import capture_generation
from castplan.capture.generation.prompts import read_prompts
from castplan.capture.model import capture
from castplan.capture.onnx_file import onnx_file_for, with_arrays_read
from castplan.capture.selecting import Selector
from castplan.capture.sentence_samples import with_texts_read
from castplan.capture.versions import naming_an_untested_transformers
from castplan.core.plan import Plan
from castplan.eager.training.step import Loss, evaluating
from castplan.inputs.samples import Batch, read_samples
from castplan.inputs.sources import sources_of
from castplan.metrics.outputs import Metric
from castplan.models.selectors import Selectors
from castplan.process.state import isolated
from castplan.programs.program import Captured
from castplan.search.gradients import GradientJudge


@needing_temporary_room()
def convert(
    model: nn.Module | ExportedProgram | PathLike,
    samples: Any,
    *,
    dtype: torch.dtype | str = "auto",
    tolerance: float | None = DEFAULT_TOLERANCE,
    metric: Metric = "auto",
    keep_fp32: Selectors = (),
    force_low: Selectors = (),
    target: str = "generic",
    io: str = "keep",
    dynamic_shapes: Any = None,
    plan: Plan | PathLike | None = None,
    progress: bool | None = None,
    methods: Mapping[str, Any] | None = None,
    compile: bool = False,
    outputs: Selector | Sequence[Selector] | None = None,
    task: str | None = None,
    loss: Loss | None = None,
    gradient_tolerance: float | None = DEFAULT_GRADIENT_TOLERANCE,
    cpu: str | None = None,
    max_size: float | str | None = None,
    journal: PathLike | None = None,
) -> Conversion:
    """Convert an FP32 model to mixed precision, and check it against the original on the samples.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, a `ScriptModule`, or the path of a .pt2, TorchScript
            or ONNX file. It is not changed.
        samples: Real inputs: one batch (a tensor, a tuple of arguments or a mapping of keyword arguments),
            or a list or other iterable of batches, which is read once. For a model with state, a `Stream` or a list
            of them. For a `SentenceTransformer` also a list of texts, and for a `CrossEncoder` a list of pairs.
            None if only `methods` are to be converted.
        dtype: float16 or bfloat16 for that and FP32 alone. "int8" or "int4" for the narrowest integers to use.
            "auto" is float16 for `generic`, and for any other target whatever its runtime has.
        tolerance: The largest error allowed on any batch. None applies the rules with no search.
        metric: "auto", "l2", "logits", "kl", "top1", "cosine", "absolute", "detections", "spectral", or a function of
            (reference outputs, outputs).
        keep_fp32: What must stay FP32: module paths or globs, module classes or instances, or op names.
        force_low: What must be low even if the rules or the numbers say otherwise; the same selectors.
        target: "generic" for the smallest model, which saves in every format. Or the fastest that is measured here
            in one runtime: "native" for torch, "aoti", "onnxruntime", "openvino" or "tvm".
        io: "keep" for inputs and outputs in their own dtypes, or "low" for low ones wherever the plan is.
        dynamic_shapes: As for `torch.export`. By default every size that the model does not fix is free.
        plan: A saved plan to apply and verify instead of searching.
        progress: Whether to show the steps. By default there are bars on a terminal, and lines if it takes long.
        methods: Samples for the model's other methods, by name. They share their weights and one plan.
        compile: For `native`, also try `torch.compile`, and keep it if it is faster. It takes minutes.
        outputs: The outputs to keep, by name, glob or index. What feeds only the others is dropped.
        task: "generate" for a transformers model that is to generate with a key-value cache. The samples are prompts.
        loss: For a plan to train with: a function from the outputs to a scalar. The gradients are then judged too.
        gradient_tolerance: The largest relative error of any weight's gradient. None measures, and pins nothing.
        cpu: For "tvm" and "onnxruntime", the ARM CPU to plan for in place of this machine, such as "graviton3".
        max_size: The most that the weights may take: bytes, or text such as "90MB". With `tolerance=None`, the result
            has the least error that fits.
        journal: A folder in which the measurements are kept, so that the same call goes on from them if it is stopped.

    Your random, grad and autocast states are left as they were. Conversions in several threads take turns.

    Models:
        - An `nn.Module` may be in half precision. Its reference is then an FP32 copy, and the result gives FP32.
        - Without `task`, a transformers model is captured with its cache off. A short FP32 generation fills any
          missing `decoder_input_ids`, so pass your own to the result.
        - `torch.autograd.grad` inside `forward` is captured, but not `torch.func.grad` over a linear layer.
        - If the model can tell whether two arguments are one tensor, or the order of keys, the module refuses the
          case that the samples did not have.
        - In TorchScript, tensors in containers and attributes stay FP32, and so does a scripted
          `nn.TransformerEncoderLayer`, which is one op. A class selector matches only the exact class. A method with
          no samples raises if it reads lowered weights, and the module raises inside an autocast region.

    Samples:
        - Arguments and results may be nested in tuples, lists, mappings, dataclasses and `SimpleNamespace`. Give one
          argument that is a mapping as `[features]`.
        - Past 32 MB, batches wait in the temporary folder.
        - A size of 0 is accepted only where it was seen to work. torchvision's Faster R-CNN takes images whose scale
          is limited by the same side as in the samples.

    Selectors:
        - One that matches nothing is an error. `force_low` lowers a custom operator only by its op name.
        - Inside `torch.cond` and `while_loop`, a module selects only the ops that read its weights.
        - For an output that is dropped, a container gets shorter, and a class with fixed fields holds None. A method
          in which none is selected keeps them all.

    Metrics:
        - Those of logits read the outputs whose names end in `logits`, or all if none does.
        - Columns 30 times smaller than the others, such as scores beside boxes, are also judged alone.
        - "detections" reads corner boxes, scores and labels, or an N x 6 tensor. Two rows, or a tenth of all, may go
          unmatched if NMS could have removed them, or their score is within 0.01 of the last row's or just above a
          multiple of 0.05. Pass a function if your own thresholds must count.

    Raises:
        CastplanError: For any bad input. It is a `ToleranceError` if the tolerance cannot be met.
    """
    policy = policy_from(model, dtype, tolerance, metric, keep_fp32, force_low, target, io, cpu)
    most_size = bytes_in(max_size)
    asked = Request(policy, metric, most_size, methods, outputs, dynamic_shapes, loss, gradient_tolerance, compile)
    request = asked.checked(model, plan, task, tolerance)
    (bars := Progress(progress)).expect(request.steps)

    samples = with_texts_read(model, samples)
    sources = sources_of([*([] if samples is None else [samples]), *(methods or {}).values()])
    if onnx_file := onnx_file_for(model):
        check_onnx_target(request.policy)
        model, samples = onnx_file, with_arrays_read(samples)

    with isolated(), _for_training(model, samples, loss) as (samples, gradients):
        with bars.stage("Capturing the model"), naming_an_untested_transformers(model):
            prompts = read_prompts(model, samples) if request.generates else None
            captured = _captured(model, samples, prompts, request)
        request = request.fitted_to(captured)
        extras = request.extras(model, gradients, progress, journal)
        measured = MeasuredModel(model, captured, request.policy, request.metric, extras, bars)
        if request.plan is None:
            outcome = measured.search(request.policy.tolerance, request.most_size)
        else:
            outcome = measured.follow(request.plan)
        about_samples = described(captured, sources, prompts)
        return result_of(outcome, measured, about_samples, request.most_size, was_searched=request.plan is None)


@contextmanager
def _for_training(model: Any, samples: Any, loss: Loss | None) -> Iterator[tuple[Any, GradientJudge | None]]:
    """With a loss, the samples are read first, and the graph is the model as it will be served."""
    if loss is None:
        yield samples, None
        return
    gradients = GradientJudge(model, batches := read_samples(samples), loss)
    with evaluating(model):
        yield batches, gradients


def _captured(model: Any, samples: Any, prompts: Sequence[Batch] | None, request: Request) -> Captured:
    if prompts is not None:
        return capture_generation(model, prompts)
    return capture(model, samples, request.dynamic_shapes, request.methods, request.outputs)
