"""Works out from a model's layout which op reads which weight, since plans before version 4 did not say."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from castplan.core.plan import Decision, Plan
from castplan.models.calls import plain_path
from castplan.ops.aten import kind_of


def with_reads(plan: Plan, model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Plan:
    """A heavy op is taken to read its module's weights. Where such ops differ, the weights' dtypes part them."""
    if any(op.reads for op in plan.ops):
        return plan
    modules = {plain_path(path): module for path, module in model.named_modules(remove_duplicate=False)}
    listed = {weight: name for name, weight in parameters.items() if name in plan.weights}  # A tied one is listed once.
    owned = defaultdict(list)
    for name, weight in parameters.items():
        if weight in listed:
            owned[name.rpartition(".")[0]].append(name if name in plan.weights else listed[weight])
    ways: dict[nn.Module | None, set[object]] = defaultdict(set)
    for op in plan.ops:
        if kind_of(op.key.name).is_heavy:
            ways[modules.get(op.key.module)].add((op.precision, op.scales))

    def reads_of(op: Decision) -> tuple[str, ...]:
        is_edited = not (op.lowered or op.rule)  # The planner gives a rule for each op that it keeps in FP32.
        if (module := modules.get(op.key.module)) is None or not (is_edited or kind_of(op.key.name).is_heavy):
            return ()
        never_called = (
            name for name, child in module.named_children() if isinstance(child, nn.Linear) and child not in ways
        )
        paths = [op.key.module, *(f"{op.key.module}.{name}".lstrip(".") for name in never_called)]
        own = tuple(name for path in paths for name in owned[path])
        if is_edited or len(ways[module]) == 1:
            return own
        alike = tuple(name for name in own if plan.weights[name] == op.dtype)
        return alike or (own if op.lowered else ())

    return replace(plan, ops=tuple(replace(op, reads=reads_of(op)) for op in plan.ops))
