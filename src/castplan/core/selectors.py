"""Finds the ops that `keep_fp32` and `force_low` name."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from castplan.base.errors import CastplanError, did_you_mean
from castplan.core.graph import Graph, plain_name
from castplan.core.policy import Policy
from castplan.core.rules import Kind, Tier


@dataclass(frozen=True)
class Selection:
    kept: dict[int, str]  # Each op, with the selector that chose it.
    forced: dict[int, str]


def select(graph: Graph, policy: Policy) -> Selection:
    kept = {op: text for text in policy.keep_fp32 for op in _matches(graph, "keep_fp32", text)}
    kept |= {index: op.pin for index, op in enumerate(graph.ops) if op.pin is not None and index not in kept}
    forced = {op: text for text in policy.force_low for op in _lowerable_matches(graph, text)}
    if both := kept.keys() & forced.keys():
        op = min(both)
        raise CastplanError(
            f'keep_fp32 "{kept[op]}" and force_low "{forced[op]}" both select {graph.ops[op]}. Narrow one of them.'
        )
    return Selection(kept, forced)


def contradiction(selector: str, op: object) -> CastplanError:
    return CastplanError(
        f'The plan\'s policy keeps "{selector}" in FP32, but the plan lowers {op}. The policy only records how the '
        "plan was made: set that op's dtype to float32, or convert again with this keep_fp32 and without the plan."
    )


def _lowerable_matches(graph: Graph, selector: str) -> list[int]:
    matches = _matches(graph, "force_low", selector)
    rules = {op: graph.ops[op].rule for op in matches}
    # Naming an unknown op vouches that it takes low inputs; naming a module around it does not.
    lowerable = [
        op for op in matches if rules[op].tier is not Tier.FIXED or (rules[op] is Kind.UNKNOWN and "::" in selector)
    ]
    contracts = {op: contract for op in matches if (contract := graph.ops[op].contract) and not contract.accepts_low}
    lowerable = [op for op in lowerable if op not in contracts]
    if not lowerable:
        first = matches[0]
        reason = f"{contracts[first].owner} asks for FP32" if first in contracts else rules[first].reason
        raise CastplanError(
            f'force_low: "{selector}" selects only ops that must stay FP32, such as {graph.ops[first]}: '
            f"{reason}. Remove this selector."
        )
    return lowerable


def _matches(graph: Graph, option: str, selector: str) -> list[int]:
    if "::" in selector:
        found = [i for i, op in enumerate(graph.ops) if names_op(selector, op.key.name)]
        if not found:
            hint = did_you_mean(selector, (op.key.name for op in graph.ops))
            raise CastplanError(f'{option}: "{selector}" matches no floating-point op in this model.{hint}')
        return found

    paths = module_paths(graph, option, selector)
    found = [index for index, op in enumerate(graph.ops) if op.modules & paths]
    if not found:
        raise CastplanError(
            f'{option}: "{selector}" matches the module "{min(paths)}", which computes nothing in floating '
            "point on these samples. Remove this selector, or give samples that reach it."
        )
    return found


def names_op(selector: str, name: str) -> bool:
    is_same_library = selector.partition("::")[0] == name.partition("::")[0]
    return fnmatchcase(name, selector) or (is_same_library and plain_name(name) == plain_name(selector))


def module_paths(graph: Graph, option: str, selector: str) -> set[str]:
    def is_selected(name: str) -> bool:
        """TorchScript's names leave out the function in which a class was defined."""
        return name.rpartition(".")[2] == selector or name in (selector, _outside_function(selector))

    by_path = {path for path in graph.classes if path == selector or fnmatchcase(path, selector)}
    paths = by_path or {path for path, classes in graph.classes.items() if any(map(is_selected, classes))}
    if not paths:
        raise CastplanError(f'{option}: "{selector}" matches no module.{_hint(graph, selector)}')
    return paths


def _outside_function(qualified_name: str) -> str:
    return re.sub(r"\w+\.<locals>\.", "", qualified_name)


def _hint(graph: Graph, selector: str) -> str:
    paths = [path for path in graph.classes if path]
    known = [re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths] if "*" in selector else paths
    classes = [names[0].rpartition(".")[2] for names in graph.classes.values() if names]
    ops = [op.key.name for op in graph.ops if plain_name(op.key.name) == selector]
    nested = [path for path in paths if path.endswith(f".{selector}")]
    top = [path for path in paths if "." not in path]
    if ops or nested:
        return f' Did you mean "{ops[0] if ops else "*." + selector}"?'
    return did_you_mean(selector, known + classes) or f" The top-level modules are: {', '.join(top) or 'none'}."
