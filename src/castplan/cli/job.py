"""What a command is asked to do, checked before the slow steps. Nothing here imports torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from castplan.backends.writing.destinations import check_output
from castplan.backends.writing.formats import FORMATS, Format, folder_format_for, format_for, format_of, names_a_folder
from castplan.base.embeddings import EMBEDDING, POOLING
from castplan.base.errors import CastplanError
from castplan.base.files import check_destination, identity_of
from castplan.base.sizes import bytes_in
from castplan.cli.subject import IMPORTED_NAME, Subject
from castplan.cli.terminal import note
from castplan.core.arm_cpus import HOST
from castplan.core.plan import Plan
from castplan.core.policy import METRICS, Policy
from castplan.core.targets import TARGETS, check_target


class Output(NamedTuple):
    path: Path
    format: Format
    options: dict[str, str]
    is_folder: bool


@dataclass(frozen=True)
class Job:
    subject: Subject
    options: dict[str, Any]  # The arguments of `castplan.convert`.
    outputs: Sequence[Output]
    plan_output: Path | None
    page_output: Path | None


class Showing(NamedTuple):
    """How a conversion is told to the user."""

    as_json: bool
    with_samples: bool
    command: Sequence[str]  # The arguments that were typed.


class Saving(NamedTuple):
    """How a model can be saved, which only the loaded model can tell."""

    has_library: bool  # Whether a name with no suffix is a folder.
    can_generate: bool = False


@dataclass(frozen=True)
class Gate:
    """What `castplan check` asks of each file."""

    tolerance: float
    metric: str
    is_timed: bool
    min_speedup: float | None
    steps: int | None
    shows_samples: bool = False


def job_for(
    subject: Subject,
    options: dict[str, Any],
    paths: Sequence[Path] = (),
    formats: Sequence[str] = (),
    cpu: str | None = None,
    plan_output: Path | None = None,
    page_output: Path | None = None,
    *,
    saving: Saving | None = None,
) -> Job:
    """Before the model is loaded there is no `saving`, and only what is wrong for any model is refused."""
    subject.check()
    saving = saving or Saving(has_library=subject.kind != "file")
    plan_path = options["plan"]
    plan = None if plan_path is None else Plan.load(plan_path)
    if options["task"] not in (None, "generate"):
        raise CastplanError(f"--task must be generate, or left out, not {options['task']!r}.")
    generates = bool(options["task"] or (plan and plan.cache))
    if generates and (subject.streaming or subject.method or options["outputs"]):
        raise CastplanError("--task generate makes its own calls. Leave out --method, --outputs and --stream.")
    if generates:
        goal = plan.policy.goal if plan else TARGETS.get(options["target"], TARGETS["generic"])
        outputs = _folders(paths, formats or [goal.format], subject.device)
    else:
        outputs = _outputs(paths, formats, subject, cpu, options["target"], saving.has_library)
        makes_own_calls = not (plan or subject.streaming or options["outputs"])
        if saving.can_generate and makes_own_calls and outputs and all(output.is_folder for output in outputs):
            note("The folder of such a model is loaded to generate, so this is done as with --task generate.")
            options = options | {"task": "generate"}
    inputs = [*subject.inputs(), *filter(None, [plan_path])]
    _check_destinations(inputs, outputs, list(filter(None, [plan_output, page_output])))

    options = options | {"target": options["target"] or _default_target(outputs, plan_path, generates)}
    options |= {"cpu": cpu} if cpu not in (None, HOST) and _takes_cpu(options["target"]) else {}
    _check_metric(options["metric"])
    bytes_in(options["max_size"])
    policy = Policy(
        **{name: options[name] for name in ("dtype", "tolerance", "target", "io", "cpu") if name in options}
    )
    if plan is not None:
        plan.check_fits(policy)
        options["plan"], policy = plan, plan.policy
    for output in outputs:
        check_target(policy.goal, output.format.name)
    return Job(replace(subject, may_pool=_may_pool(options, plan)), options, outputs, plan_output, page_output)


def _may_pool(options: dict[str, Any], plan: Plan | None) -> bool:
    """Outputs that the user names, or a plan that was made for the token states, are for the model with no pooling."""
    if plan is not None:
        return any(op.key.module.startswith(POOLING) for op in plan.ops)
    return not options["task"] and (not options["outputs"] or EMBEDDING in options["outputs"])


def check_usage(paths: Sequence[Path], subject: Subject, gate: Gate) -> None:
    """The same checks for `castplan check`, which writes nothing."""
    for option, limit in {"--tolerance": gate.tolerance, "--min-speedup": gate.min_speedup or 0}.items():
        if not 0 <= limit < math.inf:
            raise CastplanError(f"{option} must be a finite number, 0 or more, not {limit}.")
    _check_metric(gate.metric)
    for path in paths:
        format_of(path).require()
        if path.is_dir() and subject.streaming:
            raise CastplanError("A folder holds no model with state. Leave out --stream, --chunk and --carry.")
    subject.check()


def _takes_cpu(target: str | None) -> bool:
    return target in TARGETS and TARGETS[target].takes_cpu


def _check_metric(metric: str) -> None:
    if metric not in METRICS and not IMPORTED_NAME.fullmatch(metric):
        raise CastplanError(f"--metric must be one of {', '.join(METRICS)}, or module:function, not {metric!r}.")


def _outputs(
    paths: Sequence[Path],
    formats: Sequence[str],
    subject: Subject,
    cpu: str | None,
    target: str | None,
    has_library: bool,
) -> list[Output]:
    names: list[str | None] = list(formats)
    if len(formats) != len(paths):
        if len(formats) > 1 or (formats and not paths):
            raise CastplanError("Give --format once, or once for each -o, and at least one -o.")
        names = [formats[0] if formats and path in _described_by(formats[0], paths) else None for path in paths]
    outputs, device = [], subject.device
    for path, name in zip(paths, names, strict=True):
        format = format_for(path, name)
        format.require()
        format.check_device(device)
        options = {"device": device} if device else {}
        options |= {"cpu": cpu} if cpu and format.name == "tvm" else {}
        outputs.append(Output(path, format, options, has_library and names_a_folder(path, format)))
    if cpu and not _takes_cpu(target) and not any("cpu" in output.options for output in outputs):
        raise CastplanError(
            "--cpu is for TVM libraries, and for --target onnxruntime. Add --format tvm -o model.so, or leave it out."
        )
    return outputs


def _folders(paths: Sequence[Path], formats: Sequence[str | None], device: str | None) -> list[Output]:
    if len(formats) > 1 and len(formats) != len(paths):
        raise CastplanError("Give --format once, or once for each -o.")
    pairs = zip(paths, cycle(formats))
    outputs = [
        Output(path, folder_format_for(name), {"device": device} if device else {}, True) for path, name in pairs
    ]
    for output in outputs:
        output.format.require()
    return outputs


def _described_by(format: str, paths: Sequence[Path]) -> list[Path]:
    """One --format among several outputs is for those whose suffix names none, or else for a .pt2 that is a package."""
    unnamed = [path for path in paths if all(path.suffix.lower() != known.suffix for known in FORMATS.values())]
    packages = [path for path in paths if path.suffix.lower() == ".pt2" and format == "aoti"]
    if not unnamed and len(packages) != 1:
        raise CastplanError(f"Cannot tell which output --format {format} is for. Give one --format for each -o.")
    return unnamed or packages


def _default_target(outputs: Sequence[Output], plan: Path | None, generates: bool) -> str:
    """A file for OpenVINO, or a folder for one runtime, is of use only there, so it may as well be tuned there."""
    formats = {output.format.name for output in outputs} if plan is None else set()
    if formats == {"onnx"} and not generates and all(output.is_folder for output in outputs):
        return "onnxruntime"
    return "openvino" if formats == {"openvino"} else "generic"


def _check_destinations(inputs: Sequence[Path], outputs: Sequence[Output], other_outputs: Sequence[Path]) -> None:
    """Refuses a path that cannot be written, or that the command also reads or writes under any name."""
    taken = {identity_of(path): f"an input of this command ({path})" for path in inputs}

    def claim(path: Path, described: str) -> None:
        if use := taken.get(identity_of(path)):
            raise CastplanError(f"{described} is already {use}. Choose another name.")
        taken[identity_of(path)] = f"an output of this command ({path})"

    for output in outputs:
        claim(output.path, str(output.path))
    for path in other_outputs:
        check_destination(path)
        claim(path, str(path))
        if any(output.is_folder and path.resolve().is_relative_to(output.path.resolve()) for output in outputs):
            raise CastplanError(f"{path} is inside a folder that this command replaces. Choose another place.")
    for output in outputs:
        if not output.is_folder and (weights := output.format.weights_beside(output.path)):
            claim(weights, f"{weights}, where the weights of {output.path} may go,")
        if not output.is_folder and (state := output.format.state_beside(output.path)):
            claim(state, f"{state}, where the state of {output.path} may go,")
        check_output(output.format, output.path, output.is_folder)
