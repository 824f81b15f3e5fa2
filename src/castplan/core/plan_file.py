"""The plan's JSON format, laid out with one op a line so that it reads well in a diff."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from castplan.base.errors import CastplanError, did_you_mean
from castplan.core.graph import OpKey
from castplan.core.policy import Policy
from castplan.core.precisions import BYTE_CACHE, DEFAULT, FP32, LOW_FORMATS, SPELLINGS, WIDENED

FORMAT = "castplan-plan"
VERSION = 4  # What is written. Every earlier one is read too.
LARGEST_FILE = 64 << 20  # In bytes. 10,000 ops take about 2 MB.
MOST_VALUES = 2_000_000  # Each becomes an object in memory, however short its text is. An op has about ten.
_LONGEST_QUOTE = 200  # The most characters of the file that an error repeats.

_RESTORE = "Restore the file, or make the plan again."


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Op(_Strict):
    module: str
    op: str
    ordinal: int
    dtype: str
    scheme: str = ""
    scales: tuple[float, float] | msgspec.UnsetType = msgspec.UNSET
    kernel: str = DEFAULT
    reads: tuple[str, ...] = ()
    rule: str = ""
    reason: str = ""
    source: str = ""

    @property
    def key(self) -> OpKey:
        return OpKey(self.module, self.op, self.ordinal)


class _Policy(_Strict):
    dtype: str
    tolerance: float | str | None  # `Policy` has the better message for a string.
    metric: str
    keep_fp32: tuple[str, ...]
    force_low: tuple[str, ...]
    target: str
    io: str
    cpu: str | None = None
    integers: str | None = None


class _Fingerprints(_Strict):
    model: str
    graph: str
    weights: str


class File(_Strict):
    format: str
    version: int
    policy: _Policy
    fingerprints: _Fingerprints
    ops: list[Op]
    weights: dict[str, str]
    cache: str | None = None


class _Header(msgspec.Struct):
    """What every version of the format has."""

    format: msgspec.Raw = msgspec.Raw(b"null")  # They stay text, because a wrong one may be of any size.
    version: msgspec.Raw = msgspec.Raw(b"null")


def encode(
    policy: Policy, fingerprints: Mapping[str, str], ops: Sequence[Op], weights: Mapping[str, str], cache: str | None
) -> str:
    def block(lines: list[str]) -> str:
        return "\n" + ",\n".join(f"    {line}" for line in lines) + "\n  " if lines else ""

    stored = [f"{json.dumps(name)}: {json.dumps(dtype)}" for name, dtype in weights.items()]
    options = {name: value for name, value in asdict(policy).items() if name not in ("cpu", "integers") or value}
    cache_line = f'  "cache": "{cache}",\n' if cache else ""
    return (
        "{\n"
        f'  "format": "{FORMAT}",\n'
        f'  "version": {VERSION},\n'
        f'  "policy": {json.dumps(options)},\n'
        f'  "fingerprints": {json.dumps(fingerprints)},\n'
        f"{cache_line}"
        f'  "ops": [{block([json.dumps(msgspec.to_builtins(op)) for op in ops])}],\n'
        f'  "weights": {{{block(stored)}}}\n'
        "}\n"
    )


def decode(content: bytes) -> tuple[Policy, File]:
    if len(content) > LARGEST_FILE:
        raise CastplanError(f"it is larger than {LARGEST_FILE >> 20} MiB, the limit for a plan. Check the path.")
    try:
        data = _parse(content.decode(json.detect_encoding(content)))
    except msgspec.ValidationError as error:
        raise CastplanError(f"{_reworded(str(error))} {_RESTORE}") from None
    except RecursionError:
        raise CastplanError(f"it nests deeper than 16 levels, where a plan has 4. {_RESTORE}") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise CastplanError(f"it is truncated or is not JSON ({error}). {_RESTORE}") from None

    _check_one_of(data.policy.dtype, "the policy's dtype", tuple(LOW_FORMATS))
    policy = Policy(**msgspec.structs.asdict(data.policy))
    dtypes = (FP32, *LOW_FORMATS) if policy.goal.is_timed else (FP32, policy.dtype)
    if data.cache is not None:
        for_cache = (*dtypes, BYTE_CACHE) if policy.goal.has_byte_cache else dtypes
        _check_one_of(data.cache, "the dtype of the cache", for_cache)
    known = policy.goal.kernels if data.version < 3 else dict.fromkeys((*policy.goal.kernels, WIDENED))
    schemes = [precision.name for precision in policy.goal.integers]
    for op in data.ops:
        _check_one_of(op.dtype, f"the dtype of {op.key}", dtypes)
        if op.scheme:
            _check_one_of(op.scheme, f"the scheme of {op.key}", ["", *schemes])
            _check_one_of(op.dtype, f"the dtype of {op.key}, which has an integer scheme,", [FP32])
        kernels = [kernel for kernel in known if (kernel, op.scheme or op.dtype) in SPELLINGS]
        _check_one_of(op.kernel, f"the kernel of {op.key}", kernels)
        if not all(2.0**-60 <= scale <= 2.0**60 and math.frexp(scale)[0] == 0.5 for scale in op.scales or ()):
            raise CastplanError(f"the scales of {op.key} must be two powers of two, such as [1, 0.125]. {_RESTORE}")
        if unknown := next((name for name in op.reads if name not in data.weights), None):
            raise CastplanError(f'{op.key} reads "{unknown[:_LONGEST_QUOTE]}", which is not in "weights". {_RESTORE}')
        op.scales = msgspec.UNSET if op.dtype == FP32 else op.scales  # An op that was edited to FP32 needs none.
    for name, dtype in data.weights.items():
        _check_one_of(dtype, f"the dtype of weight {name}", (*dtypes, *schemes))
    return policy, data


def _parse(text: str) -> File:
    msgspec.json.decode(text, type=msgspec.Raw)  # This checks the syntax and builds nothing.
    header = msgspec.json.decode(text, type=_Header) if text.lstrip().startswith("{") else _Header()
    format, version = (msgspec.json.decode(raw) if len(raw) < 100 else None for raw in (header.format, header.version))
    if format != FORMAT:
        raise CastplanError("it is not a castplan plan. Give a file written by plan.save() or --save-plan.")
    if isinstance(version, int) and version > VERSION:
        raise CastplanError(
            f"it was made by a newer castplan (format version {version}; this one reads up to {VERSION}). "
            "Upgrade castplan, or make the plan again."
        )
    if text.count(",") > MOST_VALUES:
        raise CastplanError(f"it holds more than {MOST_VALUES:,} values, the limit for a plan. {_RESTORE}")
    data = msgspec.json.decode(text, type=File)
    _check_one_of(data.version, '"version"', range(1, VERSION + 1))
    json.loads(text, object_pairs_hook=_refuse_repeats)  # msgspec would silently keep the last one.
    return data


def _reworded(message: str) -> str:
    """msgspec says what is wrong and gives a JSON path, such as `$.ops[4]`. People count ops from 1."""
    problem, _, path = message.replace("`", '"').partition(" - at ")
    where = re.sub(r"ops\[(\d+)\]", lambda found: f"op {int(found[1]) + 1}", path.strip('"$.')) or "the file"
    if unknown := re.fullmatch(r'Object contains unknown field "(.*)"', problem, re.DOTALL):
        known = [name for part in (File, _Policy, _Fingerprints, Op) for name in part.__struct_fields__]
        name = unknown[1][:_LONGEST_QUOTE]
        return f'{where} has an unknown field "{name}".{did_you_mean(name, known)}'
    if problem.startswith('Expected "object"'):
        return f"{where} is not a JSON object."
    if where.startswith(("policy.keep_fp32[", "policy.force_low[")):
        return "the policy's selectors must be strings."
    if ".scales" in where:
        return f"{where} must be two powers of two, such as [1, 0.125]."
    if field := problem.partition("Object missing required field ")[2]:
        return f"{where} needs a field {field}."
    return f"{where} is wrong ({problem})."


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise CastplanError(f'the field "{name[:_LONGEST_QUOTE]}" is given twice in one object. Remove one.')
        seen.add(name)


def _check_one_of(value: object, what: str, legal: Sequence[object]) -> None:
    if value not in legal:
        raise CastplanError(
            f"{what[:_LONGEST_QUOTE]} is {repr(value)[:_LONGEST_QUOTE]}. It must be {' or '.join(map(repr, legal))}."
        )
