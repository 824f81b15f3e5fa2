"""Times each distinct heavy op with every kernel that this device offers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from castplan.planning.formats import FP32
from castplan.planning.plan import PACKED, PREPACKED
from castplan.planning.rules import CONVOLUTION, Kind, rule_for
from castplan.torchlib._compat import pytree
from castplan.torchlib.program import Call, Program
from castplan.torchlib.timing import interleaved, medians, seconds_for
from castplan.tuning.observe import RangeProbe

_SECONDS_PER_OP = 0.03
_HOPELESS = 5  # times slower than FP32
_STRIKES = 3  # hopeless ops of one name before a dtype is no longer tried for it
_LAYOUT_BONUS = 2
_LARGE_CAST = 1 << 18
_FEW_ROWS = 64


class KernelTimer(RangeProbe):
    """Probes one FP32 run. `seconds[op][kernel]` is then that op's time in the run, by dtype or PACKED."""

    def __init__(
        self, program: Program, dtypes: Sequence[str], packable: Collection[int], advance: Callable[[], None]
    ) -> None:
        super().__init__(program.graph)
        self.seconds: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._program, self._dtypes, self._packable, self._advance = program, dtypes, packable, advance
        self._timed: dict[Hashable, dict[Hashable, float]] = {}
        self.prepacked: dict[str, set[int]] = defaultdict(set)  # by dtype, the ops that are best prepacked
        self.with_few_rows: set[int] = set()  # packable ops, as in a model that reads one prompt at a time
        self._strikes: Counter[tuple[str, str]] = Counter()

    def on_op(self, op: int, call: Call) -> None:
        super().on_op(op, call)
        if rule_for(self._program.graph.ops[op]).kind is not Kind.HEAVY:
            return
        arguments = tuple(getattr(leaf, "shape", leaf) for leaf in pytree.tree_leaves((call.args, call.kwargs)))
        signature = call.function, op in self._packable, op in self._program.prepackable, arguments
        if signature not in self._timed:
            self._timed[signature] = self._time(op, call)
            self._advance()
        times = self._timed[signature]
        if op in self._packable and math.prod(call.result.shape[:-1]) <= _FEW_ROWS:
            self.with_few_rows.add(op)
        for kernel in (FP32, *self._dtypes, *([PACKED] if PACKED in times else [])):
            # Convolutions go together or not at all, since each change of layout costs a copy.
            bonus = _LAYOUT_BONUS if rule_for(self._program.graph.ops[op]) is CONVOLUTION else 1
            is_prepacked = times.get((kernel, PREPACKED), math.inf) < bonus * times[kernel]
            self.seconds[op][kernel] += times[(kernel, PREPACKED) if is_prepacked else kernel]
            if is_prepacked:
                self.prepacked[kernel].add(op)

    def _time(self, op: int, call: Call) -> dict[Hashable, float]:
        device, name = self._program.device, self._program.graph.ops[op].key.name
        kernels: dict[Hashable, Callable[[], Any]] = {FP32: _in_dtype(call, FP32)}
        if op in self._packable:
            kernels[PACKED] = self._program.packed_kernel(op, call)

        baseline = seconds_for(kernels[FP32], device)
        hopeless: dict[Hashable, float] = dict.fromkeys(self._dtypes, math.inf)
        for dtype in self._dtypes:
            if self._strikes[name, dtype] >= _STRIKES:
                continue
            kernel = _in_dtype(call, dtype)
            try:
                kernel()
            except RuntimeError:  # this device has no such kernel
                continue
            if min(seconds_for(kernel, device), seconds_for(kernel, device)) > _HOPELESS * baseline:
                self._strikes[name, dtype] += baseline > 1e-4  # the ratio of two tiny times is mostly noise
            else:
                self._strikes[name, dtype] = 0
                kernels[dtype] = kernel
        for dtype in [each for each in (FP32, *self._dtypes) if each in kernels and op in self._program.prepackable]:
            with suppress(RuntimeError):
                (kernel := self._program.prepacked_kernel(call, getattr(torch, dtype)))()
                kernels[dtype, PREPACKED] = kernel
        return hopeless | medians(interleaved(kernels, device, _SECONDS_PER_OP, fewest_rounds=3))


def cast_seconds(dtype: str, device: torch.device) -> tuple[float, float]:
    """The time for any one cast, and for each element."""
    casts = {
        size: partial(torch.ops.aten.to.dtype, torch.zeros(size, device=device), getattr(torch, dtype))
        for size in (1, _LARGE_CAST)
    }
    seconds = medians(interleaved(casts, device, _SECONDS_PER_OP))
    return seconds[1], max(seconds[_LARGE_CAST] - seconds[1], 0) / _LARGE_CAST


def _in_dtype(call: Call, dtype: str) -> Callable[[], Any]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(getattr(torch, dtype)) if tensor.dtype == torch.float32 else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (call.args, call.kwargs))
    return partial(call.function, *args, **kwargs)
