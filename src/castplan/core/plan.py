"""The plan: every op's precision, and the reason where that is FP32."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import astuple

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike, replacing
from castplan.core import plan_file
from castplan.core.graph import OpKey
from castplan.core.policy import Policy
from castplan.core.precisions import BYTE_CACHE, DEFAULT, FP32, FULL, INTEGER_DTYPES, PLAIN, SPELLINGS, Precision


@dataclass(frozen=True)
class Decision:
    """One op's precision. `dtype`, `scheme` and `kernel` spell it as a plan file does, and `precision` names it."""

    key: OpKey
    dtype: str
    kernel: str = DEFAULT
    rule: str = ""
    reason: str = ""
    source: str = ""
    # Powers of two for the two factors of a low matmul or convolution. Its result is scaled back in FP32.
    scales: tuple[float, float] = (1.0, 1.0)
    scheme: str = ""  # The name of its precision, if that has integers. Its operands and result are FP32 then.
    reads: tuple[str, ...] = ()  # The names of the weights among its operands, as `Plan.weights` has them.

    @property
    def precision(self) -> Precision:
        spelling = self.scheme or self.dtype
        if (self.kernel, spelling) not in SPELLINGS:
            raise CastplanError(f"The plan gives {self.key} the kernel {self.kernel!r}, which has no {spelling}.")
        return SPELLINGS[self.kernel, spelling]

    @property
    def rescaled(self) -> bool:
        return self.scales != (1, 1)

    @property
    def result_dtype(self) -> str:
        return FP32 if self.rescaled else self.precision.result

    @property
    def lowered(self) -> bool:
        return self.precision is not FULL


@dataclass(frozen=True)
class Fingerprints:
    model: str  # A digest of the names and shapes of the parameters.
    graph: str  # A digest of the ops and their wiring.
    weights: str  # A digest of the weights' values.


@dataclass(frozen=True, repr=False)
class Plan:
    """Each op's precision. docs/plans.md gives the format of its file.

    `convert` may be given another tolerance and metric beside a plan. Only a `generic` plan keeps to one low dtype.
    """

    policy: Policy
    fingerprints: Fingerprints
    ops: tuple[Decision, ...]  # In the order of the graph.
    weights: Mapping[str, str]  # Each weight's dtype or integer scheme, which follows from `ops`.
    cache: str | None = None  # The dtype of the key-value cache, in a plan for generation.

    @property
    def lowers_anything(self) -> bool:
        return any(decision.lowered for decision in self.ops)

    @property
    def integer_dtypes(self) -> list[str]:
        """The integer dtypes of its weights, the widest first."""
        used = {decision.precision.weights for decision in self.ops if decision.scheme}
        return [dtype for dtype in INTEGER_DTYPES if dtype in used]

    def with_tolerance(self, tolerance: float | None) -> "Plan":
        return replace(self, policy=replace(self.policy, tolerance=tolerance))

    def renamed(self, module: Callable[[str], str], weight: Callable[[str], str]) -> "Plan":
        """This plan for a model that has the same layers and weights under other paths."""
        ops = (
            replace(op, key=op.key._replace(module=module(op.key.module)), reads=tuple(map(weight, op.reads)))
            for op in self.ops
        )
        return replace(self, ops=tuple(ops), weights={weight(name): dtype for name, dtype in self.weights.items()})

    def check_fits(self, asked: Policy) -> None:
        """Refuses options that contradict this plan, which is applied as it is."""
        self.policy.check_fits(asked)
        parts = {BYTE_CACHE: "an int8 cache"} if self.cache == BYTE_CACHE else {}
        parts |= {dtype: f"{dtype} weights" for dtype in self.integer_dtypes}
        if unwanted := [part for dtype, part in parts.items() if dtype not in asked.allowed_integers(INTEGER_DTYPES)]:
            raise CastplanError(
                f"dtype={asked.integers or asked.dtype!r} conflicts with the plan, which has {unwanted[-1]}. "
                "A plan is applied as it is: leave out one or the other."
            )

    @property
    def is_device_specific(self) -> bool:
        """Whether it uses kernels that prepare their weights for this kind of device."""
        return any(decision.kernel not in PLAIN for decision in self.ops)

    @cached_property
    def digest(self) -> bytes:
        """A digest that is equal for plans of one graph that mean the same, whatever their reasons are."""
        ops = [(op.dtype, op.scheme, op.kernel, op.scales) for op in self.ops]
        return hashlib.sha256(repr((ops, self.cache)).encode()).digest()

    def __repr__(self) -> str:
        lowered = sum(decision.lowered for decision in self.ops)
        dtypes = ", ".join([self.policy.dtype, *self.integer_dtypes])
        return f"<Plan: {self.policy.target}, {dtypes}, {lowered} of {len(self.ops)} ops lowered>"

    def to_json(self) -> str:
        ops = [
            plan_file.Op(
                *op.key,
                op.dtype,
                op.scheme,
                op.scales if op.rescaled else UNSET,
                op.kernel,
                op.reads,
                op.rule,
                op.reason,
                op.source,
            )
            for op in self.ops
        ]
        return plan_file.encode(self.policy, asdict(self.fingerprints), ops, self.weights, self.cache)

    def save(self, path: PathLike) -> None:
        with replacing(Path(path)) as draft:
            draft.write_bytes(self.to_json().encode())

    @staticmethod
    def load(path: PathLike) -> "Plan":
        try:
            with Path(path).open("rb") as file:
                policy, data = plan_file.decode(file.read(plan_file.LARGEST_FILE + 1))
        except OSError as error:
            raise CastplanError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
        except CastplanError as error:
            raise CastplanError(f"Cannot load the plan {path}: {error}") from None
        ops = (
            Decision(
                op.key, op.dtype, op.kernel, op.rule, op.reason, op.source, op.scales or (1.0, 1.0), op.scheme, op.reads
            )
            for op in data.ops
        )
        return Plan(policy, Fingerprints(*astuple(data.fingerprints)), tuple(ops), data.weights, data.cache)
