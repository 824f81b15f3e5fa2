"""The commands and their options. torch is imported only once a command runs, so --help is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from castplan.errors import CastplanError, ToleranceError

app = typer.Typer(
    help="Mixed precision that leaves Python with the model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_SAMPLES = "--samples"
_SELECTOR = "A module path or glob, a class name, or an op name such as aten::softmax. May be repeated."


@app.command()
def convert(
    model: Annotated[
        str,
        typer.Argument(help="A .pt2 or TorchScript file, package.module:factory, or hf:ID (a hub name or a folder)."),
    ],
    samples: Annotated[
        list[Path],
        typer.Option(
            metavar="FILE...",
            help="Real inputs. A .npz or .safetensors file is one batch, with arrays named after the model's "
            "arguments; a .npy is one argument. hf: models also take text (one sample a line), images and WAV.",
        ),
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A file to write: .pt2, .pt or .onnx, or any name with --format. May be repeated.",
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="auto, float16 or bfloat16.")] = "auto",
    tolerance: Annotated[
        str | None, typer.Option(help="The largest error allowed, or none for no search.  [default: 1e-2]")
    ] = None,
    metric: Annotated[str, typer.Option(help="auto, l2, logits or detections.")] = "auto",
    keep_fp32: Annotated[list[str] | None, typer.Option(metavar="SELECTOR", help=f"Keep FP32. {_SELECTOR}")] = None,
    force_low: Annotated[list[str] | None, typer.Option(metavar="SELECTOR", help=f"Force low. {_SELECTOR}")] = None,
    target: Annotated[
        str, typer.Option(help="generic, which exports, or native, the fastest on this device.")
    ] = "generic",
    io: Annotated[str, typer.Option(help="keep the dtypes of inputs and outputs, or make them low.")] = "keep",
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="pt2, torchscript, onnx, aoti or tvm, where a suffix does not give it. Or give one for each -o.",
        ),
    ] = None,
    cpu: Annotated[str | None, typer.Option(help="For tvm: neoverse-n1, neoverse-v1.  [default: this host]")] = None,
    device: Annotated[
        str | None, typer.Option(help="Write the files for this device, and convert on it if this machine has it.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A state dict to load into the model.")] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Apply and verify this plan; no search.")] = None,
    save_plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as JSON.")] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import this first, for custom operators."),
    ] = None,
    progress: Annotated[bool | None, typer.Option(help="Show progress bars.  [default: on a terminal]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Convert an FP32 model, check it on the samples, and save it.

    Exit status: 0 done, 1 tolerance not met, 2 bad usage or input.
    """
    from castplan.cli import convert as command

    options = {
        "dtype": dtype,
        "metric": metric,
        "keep_fp32": keep_fp32 or (),
        "force_low": force_low or (),
        "target": target,
        "io": io,
        "plan": plan,
        "progress": progress,
    }
    job = command.Job(model, imports or (), weights, device, samples, output or (), formats or (), cpu, save_plan)
    print(command.run(job, options | _tolerance(tolerance), as_json))


@app.command()
def demo() -> None:
    """Train a small model that breaks in half precision, convert it, and compare."""
    from castplan.cli import demo as command

    command.run()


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
    try:
        app(_one_flag_per_sample(sys.argv[1:] if arguments is None else arguments), prog_name="castplan")
    except CastplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ToleranceError) else 2)
