"""The neutral graph that every frontend produces: FP32 values and the ops that touch them.

Views are not ops. A view is a value that shares the memory, and so the dtype, of its root. That keeps a
plan independent of the reshapes and no-op slices that come and go with the sizes of the example.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import cached_property
from typing import NamedTuple


class Origin(Enum):
    INPUT = auto()
    WEIGHT = auto()
    COMPUTED = auto()


@dataclass(frozen=True)
class Value:
    """An FP32 tensor. Values and ops are referred to by their index in the graph."""

    name: str
    origin: Origin
    root: int
    asked_fp32: bool = False  # the author wrote .float()


class Operand(NamedTuple):
    value: int
    argument: str  # its name in the op's schema


class OpKey(NamedTuple):
    """Names an op across captures: the nth op of this name in this module."""

    module: str
    name: str
    ordinal: int

    def __str__(self) -> str:
        return f"{self.name} in {self.module}" if self.module else self.name


class Trait(Flag):
    """What the op's name alone does not tell."""

    NONE = 0
    DISCRETE = auto()  # gives integers or booleans
    PROMOTES_INTEGERS = auto()  # computes with an integer tensor or a size
    OTHER_PRECISION = auto()  # touches float64, complex or already low tensors
    REDUCES = auto()  # an argument turns it into a sum
    AUTOCAST_OFF = auto()  # inside autocast(enabled=False)


class Contract(NamedTuple):
    """What a custom operator, or the function that an op is in, has declared."""

    owner: str
    accepts_low: bool
    fp32_arguments: frozenset[str] = frozenset()  # FP32 even when the op is low


@dataclass(frozen=True)
class Op:
    key: OpKey
    operands: tuple[Operand, ...]
    results: tuple[int, ...]
    source: str = ""
    modules: frozenset[str] = frozenset()  # every module path that selects it
    writes: tuple[int, ...] = ()  # roots that it changes in place
    constants: tuple[float, ...] = ()
    traits: Trait = Trait.NONE
    contract: Contract | None = None
    pin: str | None = None  # the selector with which castplan.keep_fp32 pinned it on the model

    @property
    def is_declared_fp32(self) -> bool:
        return self.pin is not None or (self.contract is not None and not self.contract.accepts_low)

    def __str__(self) -> str:
        return f"{self.key} ({self.source})" if self.source else str(self.key)


@dataclass(frozen=True)
class Graph:
    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    classes: Mapping[str, tuple[str, ...]]  # module path -> qualified names of its class and bases

    @cached_property
    def readers(self) -> Mapping[int, list[tuple[int, Operand]]]:
        """For each value, the ops that read it and how."""
        found = defaultdict(list)
        for index, op in enumerate(self.ops):
            for operand in op.operands:
                found[operand.value].append((index, operand))
        return found

    @cached_property
    def producers(self) -> Mapping[int, int]:
        """For each computed root, the op that makes it."""
        return {
            value: index
            for index, op in enumerate(self.ops)
            for value in op.results
            if self.values[value].root == value
        }

    @cached_property
    def writers(self) -> Mapping[int, list[int]]:
        """For each root that is changed in place, the ops that change it."""
        found = defaultdict(list)
        for index, op in enumerate(self.ops):
            for root in op.writes:
                found[root].append(index)
        return dict(found)

    @cached_property
    def aliases(self) -> Mapping[int, list[int]]:
        """For each root, itself and its views."""
        found = defaultdict(list)
        for index, value in enumerate(self.values):
            found[value.root].append(index)
        return dict(found)

    @property
    def has_state(self) -> bool:
        return any(self.values[root].origin is Origin.WEIGHT for root in self.writers)

    def makers(self, value: int) -> list[int]:
        """The ops whose results end up in this value's memory."""
        root = self.values[value].root
        producer = [self.producers[root]] if root in self.producers else []
        return producer + self.writers.get(root, [])

    def origin(self, value: int) -> Origin:
        return self.values[self.values[value].root].origin

    @cached_property
    def fingerprint(self) -> str:
        """Covers the ops and their wiring, but no sizes, views, devices or source lines."""

        def source_of(value: int) -> object:
            root = self.values[value].root
            return self.producers.get(root, self.values[root].origin.name)

        wiring = [(tuple(op.key), [source_of(operand.value) for operand in op.operands]) for op in self.ops]
        return hashlib.sha256(repr(wiring).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Profile:
    """What the FP32 runs showed. A value or op that no sample reached is absent."""

    peaks: Mapping[int, float]  # value -> largest finite magnitude
    whole: frozenset[int]  # values that held nothing but whole numbers
    elements: Mapping[int, int]  # value -> elements, summed over the runs
    flops: Mapping[int, int]  # op -> heavy FLOPs, summed over the runs; 0 for light ops
