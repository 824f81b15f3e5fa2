"""The commands and their options. torch is imported only after the usage is checked, so mistakes show at once."""

import sys
from collections.abc import Callable, Mapping, Sequence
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
from castplan.cli.options import (
    LOG_HANDLER,
    MODEL_HELP,
    AsJson,
    Carry,
    Chunk,
    Columns,
    Dtype,
    ForceLow,
    Imports,
    Io,
    IsChat,
    IsStream,
    KeepFp32,
    MaxSize,
    Method,
    Metric,
    Model,
    Outputs,
    PlanFile,
    Progress,
    Rows,
    Samples,
    ShowSamples,
    Target,
    Task,
    Tolerance,
    Verbose,
    Weights,
    one_flag_per_sample,
    outputs_in,
    streaming_in,
    tolerance_in,
)
from castplan.cli.subject import Subject
from castplan.cli.terminal import show

app = typer.Typer(
    help="Mixed precision that leaves Python with the model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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

    A plan and a report that have been written stay, even if the model's file then fails.

    Exit status: 0 done, 1 tolerance not met, 2 bad usage or input.
    """
    options = _arguments_of_convert(context.params)
    text = TextOptions(column or (), chat, rows)
    subject = Subject(model, samples, imports or (), weights, device, method, streaming_in(stream, chunk, carry), text)
    _convert(
        partial(job_for, subject, options, output or (), formats or (), cpu, save_plan, report),
        Showing(as_json, show_samples, context.obj),
    )


@app.command()
def check(
    files: Annotated[
        list[Path], typer.Argument(help="Files or folders in any format that convert writes, whoever made them.")
    ],
    against: Annotated[str, typer.Option(metavar="MODEL", help=f"The FP32 model. {MODEL_HELP}")],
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

    A folder stands for the models in it and in its onnx/ and openvino/ subfolders. One that generates is checked by
    generating. Float inputs are cast to what the file takes. With --device cuda, an ONNX file that the CUDA provider
    cannot load fails.

    --json names the worst_sample. With --time its speed has fp32_seconds, seconds, speedups and processor, a
    generation's prompt_seconds and tokens_per_second, and not_timed for simulations.

    Exit status: 0 all pass, 1 one is above the tolerance or too slow, 2 bad usage or input.
    """
    text = TextOptions(column or (), chat, rows)
    subject = Subject(
        against, samples, imports or (), weights, device, method, streaming_in(stream, chunk, carry), text
    )
    gate = Gate(tolerance, metric, timed or min_speedup is not None, min_speedup, steps, show_samples)
    found = [model for path in files for model in models_in(path)]
    check_usage([model.path for model in found], subject, gate)

    from castplan.cli import check as command

    shown, passed = command.run(found, subject, gate, as_json)
    show(shown)
    raise typer.Exit(0 if passed else 1)


@app.command()
def explain(
    context: typer.Context,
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

    The stock options and the pins are measured on up to five extreme batches, and by emulation on a CPU. They are
    left out for generations, streams and several methods.

    Exit status: 0 done, 1 tolerance not met, 2 bad usage or input.
    """
    options = _arguments_of_convert(context.params)
    text = TextOptions(column or (), chat, rows)
    subject = Subject(model, samples, imports or (), weights, device, method, streaming_in(stream, chunk, carry), text)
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


def _arguments_of_convert(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `castplan.convert`, from a command's options of the same names."""
    unchanged = ("dtype", "max_size", "metric", "target", "io", "progress", "task")
    return {
        **{name: given[name] for name in unchanged},
        **{name: given[name] or () for name in ("keep_fp32", "force_low")},
        **tolerance_in(given["tolerance"]),
        "plan": given["plan"] and Path(given["plan"]),
        "outputs": outputs_in(given["outputs"]),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    level = log.level
    try:
        with cleaning_up_when_stopped():
            typed = sys.argv[1:] if arguments is None else arguments
            app(one_flag_per_sample(typed), prog_name="castplan", obj=typed)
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
        log.removeHandler(LOG_HANDLER)
        log.setLevel(level)
