"""How do real ONNX files convert, beside onnxconverter-common and ModelOpt, in error under strict rounding and size?"""

import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy

import castplan
from benchmarks.manual import small, table
from benchmarks.onnx_models import FILES, OnnxCase
from benchmarks.results import Figures
from benchmarks.timing import timed
from castplan.api.checking.gate import check
from castplan.capture.onnx_file import OnnxFile, with_arrays_read

MODELS = list(FILES)
_PATIENCE = 180  # In seconds.
# Each is given the model, the result's path and one sample.
PEERS = {
    "onnxconverter-common": """
from onnxconverter_common import float16
onnx.save(float16.convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
""",
    "ModelOpt": """
from modelopt.onnx.autocast import convert_to_mixed_precision as convert
onnx.save(convert(sys.argv[1], keep_io_types=True, calibration_data=sys.argv[3], providers=["cpu"]), sys.argv[2])
""",
}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--peers", metavar="PYTHON", help="one with onnxconverter-common and nvidia-modelopt[onnx]")


def size_of(path: Path) -> int:
    return sum(part.stat().st_size for part in (path, path.with_name(f"{path.name}.data")) if part.exists())


def judged(path: Path, case: OnnxCase, seconds: float) -> Figures:
    try:
        checked = check(path, OnnxFile(case.path), with_arrays_read(case.unseen), 1e-2, "auto")
    except castplan.CastplanError:
        return {"failure": "Does not load"}
    return {"error": max(checked.errors.values()), "size": size_of(path) / size_of(case.path), "seconds": seconds}


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    case = FILES[name](folder)
    saved, seconds = timed(lambda: castplan.convert(case.path, case.samples).save(folder / "castplan.onnx"))
    figures = {"castplan": judged(saved.path, case, seconds)}
    numpy.savez(sample := folder / "sample.npz", **case.samples[0])
    for peer, code in PEERS.items() if options.peers else ():
        command = [options.peers, "-c", f"import onnx, sys{code}", case.path, path := folder / f"{peer}.onnx", sample]
        try:
            _, seconds = timed(partial(subprocess.run, command, capture_output=True, check=True, timeout=_PATIENCE))
            figures[peer] = judged(path, case, seconds)
        except subprocess.TimeoutExpired:
            figures[peer] = {"failure": f"Stopped after {_PATIENCE} s"}
        except subprocess.CalledProcessError:
            figures[peer] = {"failure": "Fails"}
    yield name, figures


def report(results: dict[str, Figures]) -> str:
    def cell(own: Figures) -> str:
        return own.get("failure") or f"{small(own['error'])}, {own['size']:.2f}, {own['seconds']:.0f} s"

    tools, absent = ["castplan", *PEERS], {"failure": "Not measured"}
    rows = [[name, *(cell(run.get(tool, absent)) for tool in tools)] for name, run in results.items()]
    return table(["File", *tools], rows)
