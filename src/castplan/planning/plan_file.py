"""The plan's JSON format, laid out with one op a line so that it reads well in a diff."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from castplan.base.errors import CastplanError, did_you_mean
from castplan.planning.formats import FP32, LOW_FORMATS
from castplan.planning.graph import OpKey
from castplan.planning.plan import DEFAULT, PACKED, PREPACKED, Decision, Fingerprints, Plan
from castplan.planning.policy import Policy

FORMAT = "castplan-plan"
VERSION = 1
LARGEST_FILE = 64 << 20  # bytes; 10,000 ops take about 2 MB
DEEPEST_NESTING = 16  # a plan has 4 levels

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_RESTORE = "Restore the file, or make the plan again."
_FILE = {"format": str, "version": int, "policy": dict, "fingerprints": dict, "ops": list, "weights": dict}
_FINGERPRINTS = {"model": str, "graph": str, "weights": str}
_POLICY = {
    "dtype": str,
    "tolerance": object,  # Policy checks it
    "metric": str,
    "keep_fp32": list,
    "force_low": list,
    "target": str,
    "io": str,
}
_OP = {"module": str, "op": str, "ordinal": int, "dtype": str}
_OP_DEFAULTS = {"kernel": DEFAULT, "rule": "", "reason": "", "source": ""}


def encode(plan: Plan) -> str:
    def block(lines: list[str]) -> str:
        return "\n" + ",\n".join(f"    {line}" for line in lines) + "\n  " if lines else ""

    ops = [json.dumps(_encode_op(decision)) for decision in plan.ops]
    weights = [f"{json.dumps(name)}: {json.dumps(dtype)}" for name, dtype in plan.weights.items()]
    return (
        "{\n"
        f'  "format": "{FORMAT}",\n'
        f'  "version": {VERSION},\n'
        f'  "policy": {json.dumps(asdict(plan.policy))},\n'
        f'  "fingerprints": {json.dumps(asdict(plan.fingerprints))},\n'
        f'  "ops": [{block(ops)}],\n'
        f'  "weights": {{{block(weights)}}}\n'
        "}\n"
    )


def _encode_op(decision: Decision) -> dict[str, object]:
    fields = dict(zip(_OP, (*decision.key, decision.dtype), strict=True))
    optional = {name: getattr(decision, name) for name in _OP_DEFAULTS}
    fields |= {"scales": decision.scales} if decision.rescaled else {}
    return fields | {name: value for name, value in optional.items() if value != _OP_DEFAULTS[name]}


def decode(content: bytes) -> Plan:
    data = _parse(content)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise CastplanError("it is not a castplan plan. Give a file written by plan.save() or --save-plan.")
    version = data.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CastplanError(
            f"it was made by a newer castplan (format version {version}; this one reads up to {VERSION}). "
            "Upgrade castplan, or make the plan again."
        )
    _check(data, "the file", _FILE)
    _check_one_of(version, '"version"', (VERSION,))

    policy = _decode_policy(data["policy"])
    _check(data["fingerprints"], '"fingerprints"', _FINGERPRINTS)
    ops = tuple(_decode_op(op, f"op {number}", policy) for number, op in enumerate(data["ops"], 1))
    for name, dtype in data["weights"].items():
        _check_one_of(dtype, f"the dtype of weight {name}", _dtypes(policy))
    return Plan(policy, Fingerprints(**data["fingerprints"]), ops, data["weights"])


def _parse(content: bytes) -> Any:
    if len(content) > LARGEST_FILE:
        raise CastplanError(f"it is larger than {LARGEST_FILE >> 20} MiB, the limit for a plan. Check the path.")
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-16 and a BOM too
        brackets = re.finditer(r"[][{}]", _STRING.sub("", text))
        if any(depth > DEEPEST_NESTING for depth in accumulate(1 if b[0] in "[{" else -1 for b in brackets)):
            raise CastplanError(f"it nests deeper than {DEEPEST_NESTING} levels, the limit for a plan. {_RESTORE}")
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_integer)
    except ValueError as error:
        raise CastplanError(f"it is truncated or is not JSON ({error}). {_RESTORE}") from None


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < 20 else float(digits)  # a longer one might not fit a float later


def _decode_policy(data: dict[str, Any]) -> Policy:
    _check(data, '"policy"', _POLICY)
    _check_one_of(data["dtype"], "the policy's dtype", tuple(LOW_FORMATS))
    selectors: dict[str, Any] = {name: tuple(data[name]) for name in ("keep_fp32", "force_low")}
    if not all(isinstance(selector, str) for group in selectors.values() for selector in group):
        raise CastplanError(f"the policy's selectors must be strings. {_RESTORE}")
    return Policy(**data | selectors)


def _decode_op(data: Any, where: str, policy: Policy) -> Decision:
    data = _OP_DEFAULTS | {"scales": [1, 1]} | data if isinstance(data, dict) else data
    _check(data, where, _OP | dict.fromkeys(_OP_DEFAULTS, str) | {"scales": list})
    key = OpKey(data["module"], data["op"], data["ordinal"])
    _check_one_of(data["dtype"], f"the dtype of {key}", _dtypes(policy))
    native = (PREPACKED, PACKED) if data["dtype"] == FP32 else (PREPACKED,)
    _check_one_of(data["kernel"], f"the kernel of {key}", (DEFAULT, *(native if policy.target == "native" else ())))
    if len(data["scales"]) != 2 or not all(map(_is_power_of_two, data["scales"])):
        raise CastplanError(f"the scales of {key} must be two powers of two, such as [1, 0.125]. {_RESTORE}")
    first, second = map(float, (1, 1) if data["dtype"] == FP32 else data["scales"])  # FP32 needs none
    return Decision(key, data["dtype"], scales=(first, second), **{name: data[name] for name in _OP_DEFAULTS})


def _dtypes(policy: Policy) -> tuple[str, ...]:
    return (FP32, *LOW_FORMATS) if policy.target == "native" else (FP32, policy.dtype)


def _is_power_of_two(number: object) -> bool:
    return type(number) in (int, float) and 2.0**-60 <= number <= 2.0**60 and math.frexp(number)[0] == 0.5  # type: ignore[operator,arg-type]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for name, value in pairs:
        if name in data:
            raise CastplanError(f'the field "{name}" is given twice in one object. Remove one.')
        data[name] = value
    return data


def _check(data: Any, where: str, fields: Mapping[str, type]) -> None:
    if not isinstance(data, dict):
        raise CastplanError(f"{where} is not a JSON object. {_RESTORE}")
    for name in sorted(data.keys() - fields.keys()):
        raise CastplanError(f'{where} has an unknown field "{name}".{did_you_mean(name, fields)} {_RESTORE}')
    for name, kind in fields.items():
        if name not in data or not isinstance(data[name], kind):
            raise CastplanError(f'{where} needs a field "{name}" of type {kind.__name__}. {_RESTORE}')


def _check_one_of(value: object, what: str, legal: tuple[object, ...]) -> None:
    if value not in legal:
        raise CastplanError(f"{what} is {value!r}. It must be {' or '.join(map(repr, legal))}.")
