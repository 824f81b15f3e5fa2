"""Tells whether a generic result will be slower than FP32 in torch on this machine, without running all of it."""

import torch
from torch.nn import functional

from castplan.planning.plan import Plan
from castplan.planning.precisions import FP32, FULL, UNIFORM
from castplan.torchlib.aten import kind_of
from castplan.torchlib.program import Call
from castplan.torchlib.timing import Clock
from castplan.tuning.op_timing import default_call

_CLEARLY_SLOWER = 0.8


def slowness_warning(plan: Plan, clock: Clock) -> str | None:
    computes_low = any(op.dtype != FP32 and kind_of(op.key.name).is_heavy for op in plan.ops)
    if plan.policy.goal.is_timed or not computes_low or clock.device.type != "cpu":
        return None
    x, weight = torch.ones(64, 256), torch.ones(256, 256)
    call = Call(functional.linear, (x, weight), {}, None)
    fp32, low = clock.compare(
        {each: default_call(call, each) for each in (FULL, UNIFORM[plan.policy.dtype])}, 0, 3
    ).values()
    if fp32 / low > _CLEARLY_SLOWER:
        return None
    return (
        f"On this CPU torch's {plan.policy.dtype} matmul has {fp32 / low:.2f} of FP32's speed, so here this file will "
        'be slower than the FP32 model. For speed, convert with target="native", "onnxruntime" or "openvino".'
    )
