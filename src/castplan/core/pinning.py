"""Pins on a finished plan. In eager mode a module's ops of one name share a precision, so they are pinned together."""

from collections.abc import Mapping
from dataclasses import replace

from castplan.core.plan import Decision, Plan
from castplan.core.precisions import DEFAULT, FP32
from castplan.core.ranges import Reason

Site = tuple[str, str]  # A module's path and an op's name.


def site_of(decision: Decision) -> Site:
    return decision.key.module, decision.key.name


def with_pins(plan: Plan, pins: Mapping[Site, Reason]) -> Plan:
    """The weights that a pinned op reads become FP32 too, so that `apply` holds the pin."""

    def decided(op: Decision) -> Decision:
        reason = pins.get(site_of(op))
        return Decision(op.key, FP32, DEFAULT, reason.rule, reason.text, op.source, reads=op.reads) if reason else op

    kept = {name: FP32 for op in plan.ops if site_of(op) in pins for name in op.reads}
    return replace(plan, ops=tuple(map(decided, plan.ops)), weights={**plan.weights, **kept})
