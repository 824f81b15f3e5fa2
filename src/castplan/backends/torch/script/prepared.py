"""The part of a file that stores plain weights, and prepares them for their kernels as it is loaded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

from castplan.backends.torch.script.statements import Writer
from castplan.backends.writing._compat import define
from castplan.kernels.registry import KERNELS, PreparedWeight

_STATE = "Tuple[List[Tensor], List[Optional[Tensor]]]"  # The matrices, and their biases.


def prepared_module(weights: Sequence[PreparedWeight]) -> torch.jit.ScriptModule:
    """A module that holds each weight under the name that `attribute_name` gives for its position."""
    holder = nn.Module().eval()
    for position, weight in enumerate(weights):
        setattr(holder, attribute_name(position), weight.packed)
    lines = [f"def __getstate__(self) -> {_STATE}:", *_storing(weights)]
    lines += [f"def __setstate__(self, state: {_STATE}) -> None:", *_loading(weights)]
    return define(holder, "\n".join([*lines, ""]))


def attribute_name(position: int) -> str:
    return f"weight{position}"


def _storing(weights: Sequence[PreparedWeight]) -> list[str]:
    writer = Writer(torch.device("cpu"), taken=set())
    pairs = [
        _write(writer, KERNELS[weight.kernel].restore, f"self.{attribute_name(position)}")
        for position, weight in enumerate(weights)
    ]
    matrices, biases = (", ".join(column) for column in zip(*pairs, strict=True))
    writer.line(f"return [{matrices}], annotate(List[Optional[Tensor]], [{biases}])")
    return writer.lines


def _loading(weights: Sequence[PreparedWeight]) -> list[str]:
    writer = Writer(torch.device("cpu"), taken=set())
    writer.line("self.training = False")
    for position, weight in enumerate(weights):
        kernel, operands = KERNELS[weight.kernel], [writer.assign(f"state[0][{position}]")]
        prepare = partial(kernel.prepare, geometry=weight.geometry)
        if weight.has_bias:
            operands.append(writer.assign(f"state[1][{position}]"))
            writer.check(f"{operands[1]} is not None", "This file is damaged: a bias is missing")
        else:
            prepare = partial(prepare, bias=None)
        # TorchScript quotes the lines around a failure, so a CPU that lacks the kernel is told what it lacks.
        first = len(writer.lines)
        (result,) = _write(writer, prepare, *operands)
        remark = f"  # This file is tuned for the {kernel.name} kernel, which needs {kernel.needs}."
        writer.lines[first:] = [line + remark for line in writer.lines[first:]]
        writer.line(f"self.{attribute_name(position)} = {result}")
    return writer.lines


def _write(writer: Writer, function: Callable[..., Any], *operands: str) -> list[str]:
    """Writes what the function does with these variables, and returns the code for each of its results."""
    graph = fx.Graph()
    tracer = GraphAppendingTracer(graph)
    results = function(*(fx.Proxy(graph.placeholder(f"operand_{number}"), tracer) for number in range(len(operands))))
    graph.output(tracer.create_arg(results))
    return writer.block(graph, operands)
