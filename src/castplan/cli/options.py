"""The options that the commands share, with their help, and how their text is read."""

import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from castplan.base.errors import CastplanError
from castplan.base.log import log
from castplan.cli.subject import Streaming
from castplan.cli.terminal import show

_SAMPLES = "--samples"
_SELECTOR = "A module path or glob, a class name, or an op name such as aten::softmax. May be repeated."
MODEL_HELP = "A .pt2, TorchScript or ONNX file, package.module:factory, or hf:ID[@REV] (a hub name or a folder)."

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
Samples = Annotated[
    list[Path],
    typer.Option(
        metavar="FILE...",
        help="Real inputs, as files or folders. A .npz, .safetensors or .pt file is one batch, with arrays named after "
        "the model's arguments; a .npy is one argument. hf: models also take text (one sample a line), "
        "tables (CSV, TSV, JSON Lines, JSON, Parquet), images and sound. A CSV may be separated by commas, semicolons, "
        "tabs or bars. A .json holds a list of rows, an object around one, or an object of columns. A chat's last "
        "message is dropped if it is the assistant's.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The column of a table that holds the text. Give two for pairs."),
]
Rows = Annotated[
    int, typer.Option(min=1, help="The most rows to take from a table, spread over it, without blanks and repeats.")
]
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
Weights = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A state dict to load into the model, also from under state_dict, model_state_dict or model.",
    ),
]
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


LOG_HANDLER = _ToStandardError()


def _show_log(is_wanted: bool) -> None:
    if is_wanted:
        log.addHandler(LOG_HANDLER)
        log.setLevel(logging.DEBUG)


Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_show_log, help="Show each step and each caught exception."),
]


def outputs_in(given: Sequence[str] | None) -> list[int | str] | None:
    return [_selector(name) for names in given for name in names.split(",")] if given else None


def _selector(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text.strip()) else text.strip()


def streaming_in(stream: bool, chunk: int | None, carry: Sequence[str] | None) -> Streaming | None:
    pairs = [pair.partition("=") for pair in carry or ()]
    if not all(name and output for name, _, output in pairs):
        raise CastplanError("--carry takes an argument's name and an output's index or name, as in --carry hidden=1.")
    carried = {name.strip(): _selector(output) for name, _, output in pairs}
    return Streaming(chunk, carried) if stream or chunk or carried else None


def tolerance_in(text: str | None) -> dict[str, float | None]:
    """As an argument of `castplan.convert`, which has the default."""
    if text is None:
        return {}
    try:
        return {"tolerance": None if text.lower() == "none" else float(text)}
    except ValueError:
        raise CastplanError(f"--tolerance must be a number such as 1e-2, or none, not {text!r}.") from None


def one_flag_per_sample(arguments: Sequence[str]) -> list[str]:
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
