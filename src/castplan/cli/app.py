"""The commands and their options. torch is imported only after the usage is checked, so mistakes show at once."""

import logging
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from castplan.base.errors import CastplanError, ToleranceError
from castplan.base.log import caught, log
from castplan.base.signals import cleaning_up_when_stopped
from castplan.cli.examples import ROWS, TextOptions
from castplan.cli.job import Gate, Job, Showing, check_usage, job_for
from castplan.cli.model_folders import models_in
from castplan.cli.subject import Streaming, Subject
from castplan.cli.terminal import show

app = typer.Typer(
    help="Mixed precision that leaves Python with the model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_SAMPLES = "--samples"
_SELECTOR = "A module path or glob, a class name, or an op name such as aten::softmax. May be repeated."
_MODEL = "A .pt2, TorchScript or ONNX file, package.module:factory, or hf:ID[@REV] (a hub name or a folder)."

Model = Annotated[str, typer.Argument(help=_MODEL)]
Samples = Annotated[
    list[Path],
    typer.Option(
        metavar="FILE...",
        help="Real inputs, as files or folders. A .npz, .safetensors or .pt file is one batch, with arrays named after "
        "the model's arguments; a .npy is one argument. hf: models also take text (one sample a line), "
        "tables (CSV, TSV, JSON Lines, JSON, Parquet), images and sound.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The column of a table that holds the text. Give two for pairs."),
]
Rows = Annotated[int, typer.Option(min=1, help="The most rows to take from a table, spread over all of it.")]
IsChat = Annotated[bool, typer.Option("--chat", help="Put each text through the chat template, as a user's message.")]
Dtype = Annotated[str, typer.Option(help="auto, float16 or bfloat16, or the narrowest integers to use: int8 or int4.")]
Tolerance = Annotated[
    str | None, typer.Option(help="The largest error allowed, or none for no search.  [default: 1e-2]")
]
Metric = Annotated[
    str, typer.Option(help="auto, l2, logits, kl, top1, cosine, absolute, detections, spectral or module:function.")
]
MaxSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The most that the weights may take, such as 90MB. With --tolerance none, the least error."
    ),
]
KeepFp32 = Annotated[list[str] | None, typer.Option(metavar="SELECTOR", help=f"Keep FP32. {_SELECTOR}")]
ForceLow = Annotated[list[str] | None, typer.Option(metavar="SELECTOR", help=f"Force low. {_SELECTOR}")]
Target = Annotated[
    str | None,
    typer.Option(
        help="generic, for every format. Or the fastest in one runtime: native, aoti, onnxruntime, openvino, tvm.  "
        "[default: openvino for a .xml, otherwise generic]"
    ),
]
Io = Annotated[str, typer.Option(help="keep the dtypes of inputs and outputs, or make them low.")]
Weights = Annotated[Path | None, typer.Option(metavar="FILE", help="A state dict to load into the model.")]
PlanFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Apply and verify this plan; no search.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="Import this first, for custom operators.")
]
Progress = Annotated[bool | None, typer.Option(help="Show the steps.  [default: on a terminal, or if it takes long]")]
Task = Annotated[
    str | None, typer.Option(help="generate, for a transformers model that is to generate with a key-value cache.")
]
Method = Annotated[
    str | None, typer.Option(metavar="NAME", help="The method that the samples are for.  [default: forward]")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Keep only this output: a name, a glob or an index. May be repeated."),
]
IsStream = Annotated[
    bool, typer.Option("--stream", help="The samples are steps in order. Each folder or sound file is one stream.")
]
Chunk = Annotated[int | None, typer.Option(min=1, help="Cut sound files into streams, with this many values a step.")]
Carry = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGUMENT=OUTPUT", help="In a stream, give this output to the next step. May be repeated."),
]
ShowSamples = Annotated[
    bool, typer.Option("--show-samples", help="Put the worst samples' text in the report, with their answers.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).replace("\n", "\n    ")  # A name cannot then start a line.
        show(f"[{record.relativeCreated / 1000:7.2f} s] {text}", sys.stderr)


_LOG_HANDLER = _ToStandardError()


def _show_log(is_wanted: bool) -> None:
    if is_wanted:
        log.addHandler(_LOG_HANDLER)
        log.setLevel(logging.DEBUG)


Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_show_log, help="Show each step and each caught exception."),
]


@app.command()
def convert(
    context: typer.Context,
    model: Model,
    samples: Samples,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A file to write: .pt2, .pt, .onnx, .xml, or any name with --format. With --task generate, or for a "
            "transformers model with no suffix, a folder. "
            "May be repeated.",
        ),
    ] = None,
    dtype: Dtype = "auto",
    tolerance: Tolerance = None,
    max_size: MaxSize = None,
    metric: Metric = "auto",
    keep_fp32: KeepFp32 = None,
    force_low: ForceLow = None,
    target: Target = None,
    io: Io = "keep",
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="pt2, torchscript, onnx, openvino, aoti or tvm, where no suffix gives it. Or one for each -o.",
        ),
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(help="The ARM CPU for tvm or onnxruntime, such as graviton3.  [default: this host]")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Write the files for this device, and convert on it if this machine has it.")
    ] = None,
    weights: Weights = None,
    plan: PlanFile = None,
    task: Task = None,
    method: Method = None,
    outputs: Outputs = None,
    column: Columns = None,
    rows: Rows = ROWS,
    chat: IsChat = False,
    stream: IsStream = False,
    chunk: Chunk = None,
    carry: Carry = None,
    save_plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as JSON.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the HTML page that explain does.")] = None,
    imports: Imports = None,
    progress: Progress = None,
    show_samples: ShowSamples = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Convert an FP32 model, check it on the samples, and save it.

    Exit status: 0 done, 1 tolerance not met, 2 bad usage or input.
    """
    options = _options(dtype, tolerance, metric, keep_fp32, force_low, target, io, plan, progress, task, outputs)
    options["max_size"] = max_size
    text = TextOptions(column or (), chat, rows)
    subject = Subject(model, samples, imports or (), weights, device, method, _streaming(stream, chunk, carry), text)
    _convert(
        partial(job_for, subject, options, output or (), formats or (), cpu, save_plan, report),
        Showing(as_json, show_samples, context.obj),
    )


@app.command()
def check(
    files: Annotated[
        list[Path], typer.Argument(help="Files or folders in any format that convert writes, whoever made them.")
    ],
    against: Annotated[str, typer.Option(metavar="MODEL", help=f"The FP32 model. {_MODEL}")],
    samples: Samples,
    tolerance: Annotated[float, typer.Option(help="The largest error allowed.")] = 1e-2,
    metric: Metric = "auto",
    timed: Annotated[bool, typer.Option("--time", help="Also measure its speed against the FP32 model.")] = False,
    min_speedup: Annotated[
        float | None, typer.Option(help="Fail below this many times the FP32 model's speed.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Run the model, and an ONNX file, on this device.")] = None,
    method: Method = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="For a folder, the tokens to generate.  [default: 32]")
    ] = None,
    column: Columns = None,
    rows: Rows = ROWS,
    chat: IsChat = False,
    stream: IsStream = False,
    chunk: Chunk = None,
    carry: Carry = None,
    weights: Weights = None,
    imports: Imports = None,
    show_samples: ShowSamples = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run saved files on samples, and compare them with the FP32 model.

    Exit status: 0 all pass, 1 one is above the tolerance or too slow, 2 bad usage or input.
    """
    text = TextOptions(column or (), chat, rows)
    subject = Subject(against, samples, imports or (), weights, device, method, _streaming(stream, chunk, carry), text)
    gate = Gate(tolerance, metric, timed or min_speedup is not None, min_speedup, steps, show_samples)
    found = [model for path in files for model in models_in(path)]
    check_usage([model.path for model in found], subject, gate)

    from castplan.cli import check as command

    shown, passed = command.run(found, subject, gate, as_json)
    show(shown)
    raise typer.Exit(0 if passed else 1)


@app.command()
def explain(
    model: Model,
    samples: Samples,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The page.")] = Path("report.html"),
    dtype: Dtype = "auto",
    tolerance: Tolerance = None,
    max_size: MaxSize = None,
    metric: Metric = "auto",
    keep_fp32: KeepFp32 = None,
    force_low: ForceLow = None,
    target: Target = None,
    io: Io = "keep",
    device: Annotated[str | None, typer.Option(help="Convert on this device, if this machine has it.")] = None,
    weights: Weights = None,
    plan: PlanFile = None,
    task: Task = None,
    method: Method = None,
    outputs: Outputs = None,
    column: Columns = None,
    rows: Rows = ROWS,
    chat: IsChat = False,
    stream: IsStream = False,
    chunk: Chunk = None,
    carry: Carry = None,
    imports: Imports = None,
    progress: Progress = None,
    show_samples: ShowSamples = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write an HTML page that shows what stays FP32, and why.

    Exit status: 0 done, 1 tolerance not met, 2 bad usage or input.
    """
    options = _options(dtype, tolerance, metric, keep_fp32, force_low, target, io, plan, progress, task, outputs)
    options["max_size"] = max_size
    text = TextOptions(column or (), chat, rows)
    subject = Subject(model, samples, imports or (), weights, device, method, _streaming(stream, chunk, carry), text)
    _convert(partial(job_for, subject, options, page_output=output), Showing(as_json, show_samples, ()))


@app.command()
def doctor(as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Measure what this machine can do, and say what to install."""
    from castplan.cli import doctor as command

    show(command.run(as_json))


@app.command()
def demo(verbose: Verbose = False) -> None:
    """Train a small model that breaks in half precision, convert it, and compare."""
    from castplan.cli import demo as command

    command.run()


@app.command()
def fetch_tvm_runtime(verbose: Verbose = False) -> None:
    """Download TVM's runtime for AArch64 with pip, unless it is there already, and print its folder."""
    from castplan.backends.tvm.fetch_runtime import fetch_runtime

    show(str(fetch_runtime()))


def _convert(job_for_model: Callable[..., Job], showing: Showing) -> None:
    subject = job_for_model().subject

    from castplan.cli import convert as command

    show(command.run(subject, job_for_model, showing))


def _options(
    dtype: str,
    tolerance: str | None,
    metric: str,
    keep_fp32: Sequence[str] | None,
    force_low: Sequence[str] | None,
    target: str | None,
    io: str,
    plan: Path | None,
    progress: bool | None,
    task: str | None,
    outputs: Sequence[str] | None,
) -> dict[str, Any]:
    """The arguments of `castplan.convert`."""
    return {
        "dtype": dtype,
        "metric": metric,
        "keep_fp32": keep_fp32 or (),
        "force_low": force_low or (),
        "target": target,
        "io": io,
        "plan": plan,
        "progress": progress,
        "task": task,
        "outputs": [_selector(each) for given in outputs for each in given.split(",")] if outputs else None,
        **_tolerance(tolerance),
    }


def _selector(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text.strip()) else text.strip()


def _streaming(stream: bool, chunk: int | None, carry: Sequence[str] | None) -> Streaming | None:
    pairs = [each.partition("=") for each in carry or ()]
    if not all(name and output for name, _, output in pairs):
        raise CastplanError("--carry takes an argument's name and an output's index or name, as in --carry hidden=1.")
    carried = {name.strip(): _selector(output) for name, _, output in pairs}
    return Streaming(chunk, carried) if stream or chunk or carried else None


def _tolerance(text: str | None) -> dict[str, float | None]:
    if text is None:
        return {}
    try:
        return {"tolerance": None if text.lower() == "none" else float(text)}
    except ValueError:
        raise CastplanError(f"--tolerance must be a number such as 1e-2, or none, not {text!r}.") from None


def _one_flag_per_sample(arguments: Sequence[str]) -> list[str]:
    """`--samples a b`, as a shell glob gives, becomes `--samples a --samples b`."""
    spread: list[str] = []
    in_samples = False
    for argument in arguments:
        if argument.startswith("-"):
            in_samples = argument.partition("=")[0] == _SAMPLES
        elif in_samples and spread[-1] != _SAMPLES:
            spread.append(_SAMPLES)
        spread.append(argument)
    return spread


def main(arguments: Sequence[str] | None = None) -> None:
    level = log.level
    try:
        with cleaning_up_when_stopped():
            typed = sys.argv[1:] if arguments is None else arguments
            app(_one_flag_per_sample(typed), prog_name="castplan", obj=typed)
    except CastplanError as error:
        caught("The command failed")
        show(f"Error: {error}", sys.stderr)
        sys.exit(1 if isinstance(error, ToleranceError) else 2)
    except OSError as error:  # For example, a name is too long or a folder may not be read.
        caught("The command failed")
        show(f"Error: {error}. Check the path and its permissions.", sys.stderr)
        sys.exit(2)
    except MemoryError:
        caught("The command failed")
        show("Error: Out of memory. Give smaller batches, or run this where there is more.", sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(_LOG_HANDLER)
        log.setLevel(level)
