"""How far each op's result is from FP32's under a plan."""

from collections.abc import Collection

import torch

from castplan.base.log import tolerating
from castplan.core.edits import Edits
from castplan.metrics.outputs import compare
from castplan.programs.program import Inputs, OpFailure, Probe, Program

_KEPT_ELEMENTS = 2048  # This many of each value are compared.


class Drift:
    """Compares each op's result with FP32's. The batch runs in FP32 once, however many plans are compared."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self._program, self._inputs = program, inputs
        self._reference = _Excerpts(program.graph.producers)
        program.observe(inputs, self._reference)

    def errors(self, edits: Edits, emulate: bool) -> dict[int, float]:
        """The relative L2 error of each op's result."""
        graph, probe = self._program.graph, _Excerpts(self._reference.values)
        with tolerating("The ops before the failure still show how it came about.", OpFailure):
            self._program.runner(edits, emulate, probe)(self._inputs, None)
        return {
            graph.producers[value]: compare(self._reference.values[value], excerpt, "l2").error
            for value, excerpt in probe.values.items()
        }


class _Excerpts(Probe):
    """Evenly spaced elements of each value, since all of them would not fit in memory."""

    def __init__(self, wanted: Collection[int]) -> None:
        self.values: dict[int, torch.Tensor] = {}
        self._wanted = wanted

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        if value in self._wanted and tensor.layout == torch.strided:
            flat = tensor.flatten()
            step = len(flat) // _KEPT_ELEMENTS | 1  # It is odd, so as not to follow one channel.
            self.values[value] = flat[::step].to("cpu", torch.float32, copy=True)
