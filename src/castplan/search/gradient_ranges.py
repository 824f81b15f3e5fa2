"""Finds the heavy ops whose FP32 gradients do not fit the low format, at the least loss scale that is promised."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.base.errors import figure
from castplan.contracts.terms import map_floats
from castplan.core.pinning import Site
from castplan.core.precisions import LowFormat
from castplan.core.ranges import Reason
from castplan.eager.steps import name_if_heavy
from castplan.models.calls import plain_path, running_modules
from castplan.search.gradients import LEAST_SCALE

RULE = "gradient"
_HEADROOM = 2


class GradientRanges(TorchFunctionMode):
    """Enter it around the forward pass. Backward then fills `pins`."""

    def __init__(self, model: nn.Module, sites: Collection[Site], low: LowFormat, most_lost: float) -> None:
        super().__init__()
        self.pins: dict[Site, Reason] = {}
        self._paths = {module: plain_path(path) for path, module in model.named_modules()}
        self._sites, self._low, self._most_lost = set(sites), low, most_lost

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_if_heavy(function)
        site = name and (self._paths.get(next(running_modules(), None)), name)  # type: ignore[arg-type]
        if site not in self._sites:
            return function(*args, **(kwargs or {}))

        def watched(tensor: torch.Tensor) -> torch.Tensor:
            # A bias's gradient may be mere noise. Where it is not, it is a sum of the result's.
            if tensor.requires_grad and tensor.dim() > 1:
                tensor.register_hook(partial(self._check, site))
            return tensor

        # A view has a gradient of its own, which is this op's share of the tensor's.
        args = map_floats(lambda argument: watched(argument.view_as(argument)), args)
        return map_floats(watched, function(*args, **(kwargs or {})))

    def _check(self, site: Site, gradient: torch.Tensor | None) -> None:
        if gradient is None or not gradient.numel() or not (peak := gradient.abs().max().item()):
            return
        at_scale = f"{self._low.name} at a loss scale of 2^10"
        if peak * LEAST_SCALE * _HEADROOM > self._low.largest:
            self.pins.setdefault(site, Reason(RULE, f"its gradient reaches {figure(peak)}, too large for {at_scale}"))
            return
        rounded = (gradient * LEAST_SCALE).to(getattr(torch, self._low.name)).float() / LEAST_SCALE
        if ((rounded - gradient) / peak).norm() > self._most_lost * (gradient / peak).norm():
            self.pins.setdefault(
                site, Reason(RULE, f"its gradient is at most {figure(peak)}, too small for {at_scale}")
            )
