"""Checks the first call of a model that starts training from other weights than its plan was measured on."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from castplan.base.errors import ToleranceError
from castplan.core.plan import Plan
from castplan.eager._compat import backward_pass_number, without_modes
from castplan.eager.first_calls import Standard, has_values, rehearse
from castplan.eager.fitting import parameters_of
from castplan.eager.training.step import evaluating
from castplan.models.python_model import parameters_digest
from castplan.models.sharding import is_sharded

# Weights move in training, and a run that is resumed must not be stopped by an error that it has trained with. This
# is the default gradient_tolerance.
_LEAST_LIMIT = 5e-2
_ONE_AT_A_TIME = threading.RLock()


class FirstCall:
    """Knows whether a model's next call under a plan must be checked. Holding the model would keep it alive."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        standard = Standard.of(plan.policy)
        self.standard = standard._replace(limit=max(standard.limit, _LEAST_LIMIT))
        self.digest = plan.fingerprints.weights
        self.is_due = not self._is_measured(model)
        self._is_running = False

    def check(self, model: nn.Module, in_fp32: Callable[..., Any], as_planned: Callable[..., Any], call: Any) -> None:
        """The plan was measured in eval mode, where no dropout can tell the two runs apart."""
        with _ONE_AT_A_TIME:
            is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
            if not self.is_due or self._is_running or backward_pass_number() >= 0 or is_traced or not has_values(*call):
                return
            self._is_running = True
            try:
                if _is_whole(model) and not self._is_measured(model):
                    with evaluating(model):
                        outputs, reference = rehearse(model, (as_planned, in_fp32), call)
                    if failure := self.standard.failure(reference, outputs):
                        raise ToleranceError(failure)
            finally:
                self._is_running = False
            self.is_due = False

    def _is_measured(self, model: nn.Module) -> bool:
        with without_modes():
            return _is_whole(model) and parameters_digest(parameters_of(model), as_fp32=True) == self.digest


def _is_whole(model: nn.Module) -> bool:
    """FSDP keeps the order of forward passes for its backward, and no process has all the weights."""
    are_plain = all(type(weight.data) is torch.Tensor and not weight.is_meta for weight in model.parameters())
    return are_plain and not any(map(is_sharded, model.modules()))
