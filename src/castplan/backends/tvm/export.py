"""Builds a library for one CPU, and says what its user needs to know."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from castplan.backends.tvm import checks
from castplan.backends.tvm.blocks import Choice, choose_blocks
from castplan.backends.tvm.compiling import compile_library
from castplan.backends.tvm.cpus import Cpu, Loop, cpu_named
from castplan.backends.tvm.flat import FlatProgram, flatten
from castplan.backends.tvm.importer import import_program
from castplan.backends.tvm.tiling import BLOCK_TERMS
from castplan.backends.writing.job import Case, Job, Written
from castplan.backends.writing.state import as_given, passing_state, with_state
from castplan.base import tools
from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.core.arm_cpus import BY_NAME, HOST
from castplan.core.policy import Policy
from castplan.core.precisions import LOW_FORMATS
from castplan.fx import nodes
from castplan.fx.portable import Exportable
from castplan.fx.stateless import Stateless
from castplan.inputs.conditions import Condition, holds
from castplan.inputs.samples import Batch
from castplan.inputs.sentences import sentences
from castplan.inputs.sizes import shapes_of
from castplan.metrics.outputs import scales_of
from castplan.process._compat import pytree

_INSTRUCTIONS = {Loop.FMLAL: "fmlal", Loop.BFMMLA: "bfmmla", Loop.PAIRS: "vdpbf16ps"}
_ADVICE = (
    'TVM computes some op differently from torch, or there is too little room. If a "pt2" file passes with room to '
    "spare, use that format; otherwise save with fixed_sizes=True, or convert with a tighter tolerance."
)


def export(given: Job[Exportable], cpu_name: str | None, fixed_sizes: bool) -> Written:
    job, cpu = passing_state(given), cpu_named(_chosen_cpu(given.plan.policy, cpu_name))
    compiler = tools.cross_compiler() if cpu.is_foreign else tools.host_compiler()
    linker = compiler.require(f"Building a TVM library for {'this machine' if cpu.name == HOST else cpu.name}")

    why_fixed: list[str] = []
    try:
        program, choice = _build(job, cpu, linker, is_free=not fixed_sizes)
    except CastplanError as error:
        if fixed_sizes:
            raise
        caught("The library cannot be built with free sizes, so fixed ones are tried.")
        program, choice = _build(job, cpu, linker, is_free=False)
        why_fixed.append(f"Its sizes could not stay free. {str(error).split('. ')[0]}.")

    notes = [_signature(program, job.source), *why_fixed, *_arithmetic(cpu, program, choice)]
    model = cpu.emulated_as
    if model and (missing := [tool for tool in tools.arm_tools() if tool.path is None]):
        installs = "; ".join(f"{tool.name} ({tool.install_command})" for tool in missing)
        unknown = f"The library was NOT RUN, so its error is unknown. To check it, install {installs}."
        return with_state(Written([], [unknown, *notes]), job)

    def complete(reference: Any, tensors: Any) -> Any:
        """Puts back the outputs that are not tensors. The caller has taken the state off the end of `tensors`."""
        leaves, state_count = pytree.tree_leaves(tensors), len(getattr(job.source, "state", ()))
        outputs = program.with_fixed_outputs([*leaves, *[torch.empty(0)] * state_count])
        return outputs[: len(outputs) - state_count]

    # The blocks were chosen on the samples. A made-up input, such as a lone token, may have outputs near zero.
    scales = None if given.first.play else scales_of([given.with_reference(given.first).reference])
    fitting = (as_given(case, job) for case in _cases_that_fit(job, program))
    cases = [case if case.is_sample else replace(case, scales=scales) for case in fitting]
    written = Written(
        _cases_for_qemu(cases) if model else cases,
        notes,
        options={"cpu": cpu.name, "qemu_model": model},
        arranged=lambda batch: Batch(tuple(batch.tensors()), {}),
        complete=complete,
        advice=_ADVICE,
    )
    return with_state(written, job)


def _chosen_cpu(policy: Policy, name: str | None) -> str | None:
    planned = policy.cpu or HOST
    if policy.target == "tvm" and name is not None and BY_NAME.get(name, name) != BY_NAME.get(planned, planned):
        raise CastplanError(f'The plan is tuned for cpu="{planned}", not for {name!r}. Convert again with that cpu.')
    return name or policy.cpu


def _build(job: Job[Exportable], cpu: Cpu, linker: str, is_free: bool) -> tuple[FlatProgram, Choice]:
    program = flatten(job.source, job.first.batch, is_free)
    for case in job.cases:
        if case.is_sample and (unmet := _unmet(program, case)):
            raise CastplanError(f"To export it, {sentences(unmet, job.source.interface.names)[0]}, unlike in a sample.")
    # This comes first, so that an op that cannot be imported is reported at once.
    module, symbols = import_program(program, checks_indices=True)
    cases = [job.with_reference(case) for case in _cases_that_fit(job, program) if case.is_sample]
    # The error of blocks would build up in a model's state, so such a model sums in FP32.
    has_state = isinstance(job.source, Stateless) or job.first.play is not None
    choice = choose_blocks(program, cases, job.limit) if cpu.has_fmla and not has_state else Choice()
    if choice.in_blocks:
        module, symbols = import_program(program, choice.in_blocks, checks_indices=True)
    compile_library(module, cpu, symbols, checks.source(cpu, job.source.interface, program.assumed), linker, job.path)
    return program, choice


def _unmet(program: FlatProgram, case: Case) -> list[Condition]:
    shapes = shapes_of(pytree.tree_leaves(tuple(case.batch)))
    return [part for part in program.assumed or () if not holds(part, shapes)]


def _cases_for_qemu(cases: Sequence[Case]) -> list[Case]:
    """The worst case, and the smallest if that differs. qemu takes a minute for a tenth of a second's work."""
    smallest = min(cases, key=lambda case: sum(tensor.numel() for tensor in case.batch.tensors()))
    return [cases[0]] if smallest is cases[0] else [cases[0], smallest]


def _cases_that_fit(job: Job[Exportable], program: FlatProgram) -> list[Case]:
    """The cases whose sizes the library takes, the worst first."""
    if program.assumed is not None:
        return [case for case in job.cases if not _unmet(program, case)]

    def sizes(case: Case) -> list[Any]:
        return [tensor.shape for tensor in case.batch.tensors()]

    def is_first(case: Case) -> bool:
        return all(a.equal(b) for a, b in zip(case.batch.tensors(), job.first.batch.tensors(), strict=True))

    fitting = [case for case in job.cases if sizes(case) == sizes(job.first)]
    return fitting if any(map(is_first, fitting)) else [*fitting, job.first]


def _signature(program: FlatProgram, source: Exportable) -> str:
    def described(node: fx.Node) -> str:
        tensor = nodes.example_of(node)
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    inputs = ", ".join(f"{node.name}: {described(node)}" for node in program.inputs)
    outputs = [described(node) for node in program.outputs if isinstance(node, fx.Node)]
    result = outputs[0] if len(outputs) == 1 else f"({', '.join(outputs)})"
    dropped = " Outputs that are not tensors are left out." if len(outputs) < len(program.outputs) else ""
    sizes = "Sizes are fixed to the first sample's" if program.assumed is None else "Named sizes are free"
    limits = "".join(f" {limit}." for limit in sentences(program.assumed or (), source.interface.names))
    return f"{sizes}, and containers are flattened: main({inputs}) -> {result}.{dropped}{limits}"


def _arithmetic(cpu: Cpu, program: FlatProgram, choice: Choice) -> list[str]:
    notes = []
    if cpu.name == HOST:
        notes.append(f"The library is for this machine's CPU ({cpu.target.attrs['mcpu']}), and may not run on others.")
    dtypes = {
        str(tensor.dtype).removeprefix("torch.") for node in program.graph.nodes for tensor in nodes.tensors_of(node)
    }
    for dtype in sorted(dtypes & LOW_FORMATS.keys()):
        if cpu.loop_for(dtype) is not Loop.WIDENED:
            others = " outside blocks" if dtype == "float16" and choice.in_blocks else ""
            notes.append(f"Products of {dtype}{others} are summed in FP32, with {_INSTRUCTIONS[cpu.loop_for(dtype)]}.")
        elif not (dtype == "float16" and cpu.has_fmla):
            notes.append(
                f"It uses no {dtype} arithmetic on this CPU: such values are widened to FP32 as they are read."
            )
    if count := len(choice.in_blocks):
        notes.append(
            f"{count} {'op sums' if count == 1 else 'ops sum'} blocks of up to {BLOCK_TERMS} products in float16, "
            "with fmla, and the blocks in FP32."
        )
    for held, why in ((choice.overflowing, "could overflow"), (choice.inexact, "would miss the tolerance")):
        if held:
            notes.append(f"Summed in FP32 throughout, because float16 blocks {why}: {_listed(held)}.")
    return notes


def _listed(ops: Sequence[fx.Node]) -> str:
    counts = Counter(f"{nodes.name_of(op)} at {nodes.source_of(op) or op.name}" for op in ops)
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())
