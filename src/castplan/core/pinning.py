"""Pins on a finished plan. In eager mode a module's ops of one name share a precision, so they are pinned together."""

from collections.abc import Mapping
from dataclasses import replace

from castplan.core.plan import Decision, Plan
from castplan.core.precisions import FP32
from castplan.core.ranges import Reason

Site = tuple[str, str]  # A module's path and an op's name.


def site_of(decision: Decision) -> Site:
    return decision.key.module, decision.key.name


def with_pins(plan: Plan, pins: Mapping[Site, Reason]) -> Plan:
    """Only the ops change. The caller brings the weights' dtypes into line."""

    def decided(op: Decision) -> Decision:
        reason = pins.get(site_of(op))
        return Decision(op.key, FP32, rule=reason.rule, reason=reason.text, source=op.source) if reason else op

    return replace(plan, ops=tuple(map(decided, plan.ops)))
