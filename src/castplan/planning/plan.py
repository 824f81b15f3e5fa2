"""The plan: every op's precision, and the reason where that is FP32."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike, replacing
from castplan.planning.formats import FP32
from castplan.planning.graph import OpKey
from castplan.planning.policy import Policy

DEFAULT = "default"  # the ATen kernel for the op's dtype
PACKED = "packed-float16"  # FP32 activations and sums over float16 weights packed for the CPU
PREPACKED = "prepacked"  # oneDNN's kernel for the op's dtype, over weights laid out in advance


@dataclass(frozen=True)
class Decision:
    key: OpKey
    dtype: str
    kernel: str = DEFAULT
    rule: str = ""
    reason: str = ""
    source: str = ""
    # Powers of two for the two factors of a low matmul or convolution. Its result is scaled back in FP32.
    scales: tuple[float, float] = (1.0, 1.0)

    @property
    def rescaled(self) -> bool:
        return self.scales != (1, 1)

    @property
    def result_dtype(self) -> str:
        return FP32 if self.rescaled else self.dtype

    @property
    def lowered(self) -> bool:
        return self.dtype != FP32 or self.kernel == PACKED


@dataclass(frozen=True)
class Fingerprints:
    model: str  # the names and shapes of the parameters
    graph: str  # the ops and their wiring
    weights: str  # the weights' values


@dataclass(frozen=True, repr=False)
class Plan:
    policy: Policy
    fingerprints: Fingerprints
    ops: tuple[Decision, ...]  # in the order of the graph
    weights: Mapping[str, str]  # name -> dtype; follows from `ops`

    @property
    def lowers_anything(self) -> bool:
        return any(decision.lowered for decision in self.ops)

    @property
    def is_device_specific(self) -> bool:
        """True if it uses kernels that no file can hold."""
        return any(decision.kernel != DEFAULT for decision in self.ops)

    def __repr__(self) -> str:
        lowered = sum(decision.lowered for decision in self.ops)
        return f"<Plan: {self.policy.target}, {self.policy.dtype}, {lowered} of {len(self.ops)} ops lowered>"

    def to_json(self) -> str:
        from castplan.planning.plan_file import encode

        return encode(self)

    def save(self, path: PathLike) -> None:
        with replacing(Path(path)) as draft:
            draft.write_bytes(self.to_json().encode())

    @staticmethod
    def load(path: PathLike) -> "Plan":
        from castplan.planning.plan_file import LARGEST_FILE, decode

        try:
            with Path(path).open("rb") as file:
                return decode(file.read(LARGEST_FILE + 1))
        except OSError as error:
            raise CastplanError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
        except CastplanError as error:
            raise CastplanError(f"Cannot load the plan {path}: {error}") from None
