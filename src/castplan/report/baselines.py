"""What `.half()` and autocast give for the same model and batches."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from castplan.base.errors import summary
from castplan.base.log import caught
from castplan.base.progress import Progress
from castplan.capture.huggingface import cache_off
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Comparison, Metric, compare, overall
from castplan.models.python_model import preserved
from castplan.ops.aten import kind_of
from castplan.ops.casting import EMULATED, emulated
from castplan.process._compat import TorchDispatchMode, operator_name
from castplan.process.state import seeded
from castplan.report.comparison import Option, low_copy, lowered_share_of, weight_bytes_of
from castplan.report.details import Baseline, NotMeasured
from castplan.search.observe import Observed

aten = torch.ops.aten


def measure_baselines(
    model: Any, batches: Sequence[Batch], observed: Observed, dtype: str, metric: Metric, progress: Progress
) -> dict[str, Baseline | NotMeasured]:
    module = model.module() if isinstance(model, ExportedProgram) else model
    low, device = getattr(torch, dtype), observed.program.device
    kernels = WideKernels if device.type == "cpu" else nullcontext

    def run(option: Option, batch: Batch) -> Any:
        # A TorchScript module's state is out of `preserved`'s reach.
        is_script = isinstance(option.module, torch.jit.ScriptModule)
        option = Option(copy.deepcopy(option.module), option.input_dtype, option.autocast) if is_script else option
        with nullcontext() if is_script else preserved(option.module), cache_off(option.module), seeded(device):
            return option(batch.map(torch.clone))

    def compared(option: Option, number: int) -> Comparison:
        with kernels():
            outputs = run(option, batches[number])
        return compare(observed.reference(number), outputs, metric, observed.scales)

    def measured(option: Option) -> Baseline:
        with kernels():
            share = lowered_share_of(partial(run, option, batches[0]))
        error = overall([compared(option, number) for number in range(len(batches))])
        return Baseline(error, weight_bytes_of(option.module), share)

    options = {
        ".half()" if low == torch.float16 else ".bfloat16()": lambda: Option(low_copy(module, low), low),
        "autocast": lambda: Option(module, autocast=low),
    }
    found: dict[str, Baseline | NotMeasured] = {}
    with progress.stage("Measuring the stock options", len(options)) as advance:
        for name, make in options.items():
            try:
                found[name] = measured(make())
            except Exception as error:  # This is the model's own code, which may fail in any way once it is low.
                caught("%s fails on this model.", name)
                found[name] = NotMeasured(f"fails with {summary(error)}")
            advance()
    return found


class WideKernels(TorchDispatchMode):
    """Runs low matmuls and convolutions in FP32 and rounds the result, which is up to 60 times faster on a CPU."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A linear layer arrives here as one of these two. In that form a large one is emulated in pieces.
        if function is aten.mm.default:
            return emulated(aten.linear.default, (args[0], args[1].t()), {})
        if function is aten.addmm.default and args[0].shape == args[2].shape[1:] and not kwargs:
            return emulated(aten.linear.default, (args[1], args[2].t(), args[0]), {})
        if kind_of(operator_name(function) or "") in EMULATED:
            return emulated(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))
