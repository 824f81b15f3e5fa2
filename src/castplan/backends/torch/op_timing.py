"""Times each distinct heavy op with every kernel and precision that this device offers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from castplan.base.log import caught, log
from castplan.core.graph import Profile
from castplan.core.precisions import DEFAULT, FULL, KERNEL_PRECISIONS, Precision
from castplan.core.rules import Kind
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.kernels.registry import available
from castplan.ops.layers import Layer, layer_of
from castplan.process._compat import operator_name, pytree
from castplan.process.recurrent import flattened_arguments
from castplan.process.timing import Clock
from castplan.programs.program import Call, Program
from castplan.search.observe import RangeProbe

_SECONDS_PER_OP = 0.03
_HOPELESS = 5  # A kernel that is this many times slower than FP32 is not timed any further.
_STRIKES = 3  # After this many hopeless ops of one name, their precision is no longer tried for that name.
_LAYOUT_BONUS = 2  # A convolution keeps the default kernel only if that is this many times as fast as the others.
_LONG_ENOUGH_TO_JUDGE = 1e-4  # In seconds. The ratio of two shorter times is mostly noise.
_LARGE_CAST = 1 << 18
_BEYOND_CACHES = 1 << 25
_CACHE_BYTES = 32 << 20
_FEW_ROWS = 64

Times = dict[tuple[str, Precision], float]


class OpTimer(RangeProbe):
    """Probes one FP32 run. It then knows each op's time at each precision, with the kernel that is best there."""

    is_timing = True

    def __init__(
        self,
        program: Program,
        precisions: Callable[[int], Sequence[Precision]],
        clock: Clock,
        advance: Callable[[], None],
    ) -> None:
        super().__init__(program.graph)
        self.seconds: dict[int, dict[Precision, float]] = defaultdict(lambda: defaultdict(float))
        self.kernels: dict[int, dict[Precision, str]] = defaultdict(dict)  # The default kernel is left out.
        self.with_few_rows: set[int] = set()  # Such ops are in a model that reads one prompt at a time.
        self._program, self._precisions, self._clock, self._advance = program, precisions, clock, advance
        self._timed: dict[Hashable, Times] = {}
        self._strikes: Counter[tuple[str, Precision]] = Counter()

    def on_op(self, op: int, call: Call) -> None:
        super().on_op(op, call)
        node, precisions = self._program.graph.ops[op], tuple(self._precisions(op))
        if not node.rule.is_heavy:
            return
        layer = layer_of(node.key.name, call.args, call.kwargs) if op in self._program.layers else None
        arguments = tuple(getattr(leaf, "shape", leaf) for leaf in pytree.tree_leaves((call.args, call.kwargs)))
        signature = call.function, layer is None, precisions, arguments
        if signature not in self._timed:
            times = self._timed[signature] = self._time(node.key.name, call, layer, precisions)
            log.info(
                "%s takes %s.",
                node,
                {f"{kernel} {precision.name}": time for (kernel, precision), time in times.items()},
            )
            self._advance()
        if layer and math.prod(call.result.shape[:-1]) <= _FEW_ROWS:
            self.with_few_rows.add(op)

        # Convolutions leave the default kernel together or not at all, since each change of layout costs a copy.
        handicap = _LAYOUT_BONUS if node.rule is Kind.CONVOLUTION else 1
        for precision in precisions:
            offered = {kernel: time for (kernel, timed), time in self._timed[signature].items() if timed == precision}
            if offered:
                best = min(offered, key=lambda kernel: offered[kernel] * (handicap if kernel == DEFAULT else 1))
                self.seconds[op][precision] += offered[best]
                self.kernels[op] |= {} if best == DEFAULT else {precision: best}

    def _time(self, name: str, call: Call, layer: Layer | None, precisions: Sequence[Precision]) -> Times:
        calls = {(DEFAULT, FULL): default_call(call, FULL)}
        baseline = self._clock.once(calls[DEFAULT, FULL])
        hopeless = {}
        for precision in (low for low in precisions if low is not FULL and low in KERNEL_PRECISIONS[DEFAULT]):
            if bound := self._unless_hopeless(name, call, precision, baseline):
                calls[DEFAULT, precision] = bound
            else:
                hopeless[DEFAULT, precision] = math.inf
        for kernel, precision in available(layer.geometry, self._program.device) if layer else ():
            if layer and precision in precisions and (DEFAULT, precision) not in hopeless:
                calls[kernel.name, precision] = kernel_call(kernel, precision, layer)
        return hopeless | self._clock.compare(calls, _SECONDS_PER_OP, rounds=3)

    def _unless_hopeless(
        self, name: str, call: Call, precision: Precision, baseline: float
    ) -> Callable[[], Any] | None:
        if self._strikes[name, precision] >= _STRIKES:
            return None
        bound = default_call(call, precision)
        try:
            bound()
        except RuntimeError:
            caught("This device has no %s kernel for %s.", precision.name, name)
            return None
        if min(self._clock.once(bound), self._clock.once(bound)) <= _HOPELESS * baseline:
            self._strikes[name, precision] = 0
            return bound
        if baseline > _LONG_ENOUGH_TO_JUDGE:
            self._strikes[name, precision] += 1
        return None


def cast_seconds(dtype: str, clock: Clock) -> tuple[float, float]:
    """The time for any one cast, and for each element."""
    large = _LARGE_CAST if clock.device.type == "cpu" else _LARGE_CAST << 7  # A GPU needs more to be kept busy.
    casts = {
        size: partial(torch.ops.aten.to.dtype, torch.zeros(size, device=clock.device), getattr(torch, dtype))
        for size in (1, large)
    }
    seconds = clock.compare(casts, _SECONDS_PER_OP, rounds=5)
    return seconds[1], max(seconds[large] - seconds[1], 0) / large


def seconds_for_a_cold_byte(profile: Profile, clock: Clock) -> float:
    """The weights of a large model come from memory in every call, but those of an op that is timed alone do not."""
    if clock.device.type != "cpu" or 4 * sum(profile.weights.values()) <= _CACHE_BYTES:
        return 0.0
    large = torch.ones(_BEYOND_CACHES, device=clock.device)
    return clock.compare({0: large.sum}, _SECONDS_PER_OP, rounds=3)[0] / large.nbytes


def default_call(call: Call, precision: Precision) -> Callable[[], Any]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(getattr(torch, precision.arithmetic)) if tensor.dtype == torch.float32 else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (call.args, call.kwargs))
    return partial(call.function, *flattened_arguments(operator_name(call.function) or "", args), **kwargs)


def kernel_call(kernel: Kernel, precision: Precision, layer: Layer) -> Callable[[], Any]:
    """The layer's FP32 tensors, cast and prepared as a converted module would have them."""
    dtype = getattr(torch, precision.arithmetic)
    layout = torch.channels_last if layer.geometry else torch.preserve_format
    weight = layer.weight.t() if layer.is_transposed else layer.weight
    bias = None if layer.bias is None else layer.bias.to(dtype)
    prepared = kernel.prepare(weight.to(dtype), bias if kernel.prepares_bias else None, layer.geometry)
    activation = layer.activation.to(dtype, memory_format=layout)
    return partial(kernel.run, activation, prepared, None if kernel.prepares_bias else bias, layer.geometry, Epilogue())
