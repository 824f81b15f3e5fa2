"""The neutral graph that every frontend produces: FP32 values and the ops that touch them.

Views are not ops. A view is a value that shares the memory, and so the dtype, of its root. That keeps a
plan independent of the reshapes and no-op slices that come and go with the sizes of the example.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property
from typing import NamedTuple

from castplan.core.rules import Kind, Role, Tier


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
    asked_fp32: bool = False  # Whether the author wrote .float() here.


class Operand(NamedTuple):
    value: int
    argument: str  # Its name in the op's schema.
    role: Role = Role.DATA


def plain_name(name: str) -> str:
    """`aten::_softmax` is `softmax` and `aten::relu_` is `relu`. Other libraries keep their prefix."""
    library, _, short = name.partition("::")
    return short.strip("_") if library in ("aten", "higher_order", "prim") else name


class OpKey(NamedTuple):
    """Names an op across captures: the nth op of this name in this module."""

    module: str
    name: str
    ordinal: int

    def __str__(self) -> str:
        return f"{self.name} in {self.module}" if self.module else self.name


class Trait(Flag):
    """What the op's kind alone does not tell."""

    NONE = 0
    DISCRETE = auto()  # It gives integers or booleans.
    PROMOTES_INTEGERS = auto()  # It computes with an integer tensor or a size.
    OTHER_PRECISION = auto()  # It touches float64, complex or already low tensors.
    REDUCES = auto()  # An argument turns it into a sum.
    AUTOCAST_OFF = auto()  # It is inside autocast(enabled=False).
    LINEAR = auto()  # It adds or scales elements, so a mask constant passes through it.
    GUARDS = auto()  # It adds or clamps, which is how an epsilon is used.
    POWER = auto()  # It takes a root, a reciprocal or a power, which is what an epsilon protects.
    ROUNDS = auto()  # It may round to whole numbers.
    SCALES = auto()  # It multiplies elements.
    BOUNDS = auto()  # Its result stays in range when its input grows.
    SUMS_FREE_LENGTH = auto()  # It adds up as many terms as a free size says.
    SETS_SIZES = auto()  # A size is computed from its result.
    CUSTOM = auto()  # It is an operator of some other library.
    STRUCTURAL = auto()  # It is control flow or a container, not a function of tensors.


class Contract(NamedTuple):
    """What a custom operator, or the function that an op is in, has declared."""

    owner: str
    accepts_low: bool
    fp32_arguments: frozenset[str] = frozenset()  # These are FP32 even when the op is low.


@dataclass(frozen=True)
class Op:
    key: OpKey
    operands: tuple[Operand, ...]
    results: tuple[int, ...]
    source: str = ""
    modules: frozenset[str] = frozenset()  # Every module path that selects it.
    writes: tuple[int, ...] = ()  # The roots that it changes in place.
    constants: tuple[float, ...] = ()
    traits: Trait = Trait.NONE
    contract: Contract | None = None
    pin: str | None = None  # The selector with which castplan.keep_fp32 pinned it on the model.
    kind: Kind = Kind.UNKNOWN

    @cached_property
    def rule(self) -> Kind:
        """The kind whose rule applies: its own, unless its arguments or results make it something stricter."""
        is_discrete = Trait.DISCRETE in self.traits and self.kind is not Kind.LOOKUP
        if self.kind.tier is Tier.FIXED:
            # Comparisons, argmax and casts to integers are known by their results. A view of the bits writes.
            is_function = not (self.traits & (Trait.CUSTOM | Trait.STRUCTURAL) or self.writes)
            return Kind.DECISION if is_discrete and is_function and not self.results else self.kind
        if Trait.OTHER_PRECISION in self.traits or (not self.operands and self.kind is not Kind.FILL):
            return Kind.CONVERSION
        if is_discrete:
            return Kind.DECISION
        return Kind.SUM if Trait.REDUCES in self.traits else self.kind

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
    classes: Mapping[str, tuple[str, ...]]  # By module path, the qualified names of its class and bases.
    # For a model that generates: each input that holds past keys or values, with the output that extends it.
    cache: tuple[tuple[int, int], ...] = ()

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

    @cached_property
    def cache_ops(self) -> list[int]:
        """The ops that append to the cache. Their dtype is the cache's."""
        return sorted({op for _, present in self.cache for op in self.makers(present)})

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

    def weights_of(self, op: Op) -> list[Operand]:
        return [operand for operand in op.operands if self.origin(operand.value) is Origin.WEIGHT]

    def matrices_of(self, op: Op) -> list[int]:
        """The roots of the weights that it multiplies by or looks up, which leaves out a bias."""
        return [self.values[operand.value].root for operand in self.weights_of(op) if operand.role.is_data]

    def reads_of(self, root: int) -> list[tuple[int, Operand]]:
        """The ops that read this root or any view of it, and how."""
        return [read for alias in self.aliases[root] for read in self.readers[alias]]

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

    peaks: Mapping[int, float]  # Each value's largest finite magnitude.
    whole: frozenset[int]  # The values that held nothing but whole numbers.
    elements: Mapping[int, int]  # Each value's elements, summed over the runs.
    flops: Mapping[int, int]  # Each op's FLOPs, summed over the runs. A light op has 0.
    runs: int = 1  # How many calls there were.
    weights: Mapping[int, int] = field(default_factory=dict)  # The elements of each root that is a weight.
