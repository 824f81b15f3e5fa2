"""castplan beside the stock options, each measured in the same way and in the same run."""

import copy
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from castplan.base.errors import figure
from castplan.base.sizes import size
from castplan.inputs.samples import Batch
from castplan.kernels.registry import work_of
from castplan.metrics.outputs import Metric, compare
from castplan.process._compat import TorchDispatchMode, operator_name
from castplan.process.timing import interleaved
from castplan.programs.program import Call
from castplan.report.text import table

FP32 = "FP32"


@dataclass(frozen=True)
class Option:
    module: nn.Module
    input_dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None

    def __call__(self, batch: Batch) -> Any:
        args, kwargs = batch
        if self.input_dtype:
            args, kwargs = batch.map(lambda x: x.to(self.input_dtype) if x.is_floating_point() else x)
        if self.autocast is None:
            return self.module(*args, **kwargs)
        with torch.autocast(batch.tensors()[0].device.type, dtype=self.autocast):
            return self.module(*args, **kwargs)


@dataclass(frozen=True)
class Row:
    name: str
    errors: Mapping[str, float]  # By metric, the worst on any batch.
    weight_bytes: int
    lowered_share: float
    seconds: float
    speedups: tuple[float, float, float]  # The quartiles of each round's ratio to FP32.


def low_copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """What `.half()` gives for a copy of the model, but with no FP32 copy of the weights on the way."""
    already_copied = {
        id(weight): nn.Parameter(weight.detach().to(dtype, copy=True), weight.requires_grad)
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.is_floating_point()
    }
    return copy.deepcopy(model, already_copied).to(dtype)


def stock_options(model: nn.Module, dtypes: Sequence[torch.dtype]) -> dict[str, Option]:
    options = {FP32: Option(model)}
    for dtype in dtypes:
        options[".half()" if dtype == torch.float16 else ".bfloat16()"] = Option(low_copy(model, dtype), dtype)
    for dtype in dtypes:
        options[f"autocast {str(dtype).removeprefix('torch.')}"] = Option(model, autocast=dtype)
    return options


@torch.no_grad()
def measure(
    options: Mapping[str, Option], batches: Sequence[Batch], metrics: Mapping[str, Metric], seconds: float
) -> list[Row]:
    """Errors are over all the batches; the share lowered and the latency are on the first."""
    references = [options[FP32](batch) for batch in batches]
    calls = {name: partial(option, batches[0]) for name, option in options.items()}
    times = interleaved(calls, batches[0].tensors()[0].device, seconds)
    rows = []
    for name, option in options.items():
        pairs = list(zip(references, map(option, batches), strict=True))
        errors = {label: max(compare(*pair, metric).error for pair in pairs) for label, metric in metrics.items()}
        low, middle, high = statistics.quantiles([a / b for a, b in zip(times[FP32], times[name], strict=True)])
        eager = replace(
            option, module=getattr(option.module, "_orig_mod", option.module)
        )  # Compiled code hides its ops.
        share = lowered_share_of(partial(eager, batches[0]))
        rows.append(
            Row(
                name,
                errors,
                weight_bytes_of(option.module),
                share,
                statistics.median(times[name]),
                (low, middle, high),
            )
        )
    return rows


def render(rows: Sequence[Row], percentages: Collection[str] = ()) -> str:
    def cell(metric: str, error: float) -> str:
        if error == math.inf:
            return "NaN or inf"
        return f"{error:.0%}" if metric in percentages else figure(error)

    header = ("", *rows[0].errors, "weights", "FLOPs low", "latency", "speed (quartiles)")
    lines = [
        (
            row.name,
            *(cell(*item) for item in row.errors.items()),
            size(row.weight_bytes),
            f"{row.lowered_share:.0%}",
            f"{row.seconds * 1e3:.1f} ms",
            "{1:.2f}x ({0:.2f}-{2:.2f})".format(*row.speedups),
        )
        for row in rows
    ]
    return "\n".join(table([header, *lines]))


def weight_bytes_of(module: nn.Module) -> int:
    tensors = list(itertools.chain(module.state_dict().values(), module.buffers()))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def lowered_share_of(run: Callable[[], object]) -> float:
    with _FlopsByPrecision() as counter:
        run()
    return counter.low / counter.total if counter.total else 0.0


class _FlopsByPrecision(TorchDispatchMode):
    """Counts what reaches the kernels, so it needs no report and treats every option alike."""

    low = total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        flops, is_low = work_of(operator_name(function) or "", Call(function, args, kwargs or {}, result))
        self.total += flops
        self.low += flops if is_low else 0
        return result
