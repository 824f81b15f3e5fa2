"""Real ONNX files as the model: error under strict rounding on unseen inputs, size and time, beside the peers.

python benchmarks/onnx_files.py [MODEL ...] [--peers PYTHON] [--keep FOLDER]

PYTHON is that of an environment with onnxconverter-common and nvidia-modelopt[onnx].
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy
import onnx
import torch
from models import processor
from onnx_cases import FILES

import castplan
from castplan.api.checking.gate import check
from castplan.capture.onnx_file import OnnxFile, with_arrays_read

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


def size_of(path):
    return sum(each.stat().st_size for each in (path, path.with_name(f"{path.name}.data")) if each.exists())


def measured(path, case):
    try:
        checked = check(path, OnnxFile(case.path), with_arrays_read(case.unseen), 1e-2, "auto")
    except castplan.CastplanError as error:
        return f"does not run: {str(error)[-200:]}"
    errors = ", ".join(f"{error:.1e} {how}" for how, error in checked.errors.items())
    size = size_of(path) / size_of(case.path)
    return f"{'' if checked.passed else 'MISS '}{errors} by {checked.metric}; size {size:.2f}"


def run(name, arguments, folder):
    case, start = FILES[name](folder), time.perf_counter()
    result = castplan.convert(case.path, case.samples)
    with redirect_stderr(StringIO()):
        saved = result.save(folder / f"{name}.castplan.onnx")
    seconds = time.perf_counter() - start
    onnx.checker.check_model(saved.path, full_check=True)
    print(
        f"{name}\n  castplan: {measured(saved.path, case)}; {seconds:.0f} s; {result.report.lowered_share:.0%} low",
        flush=True,
    )
    if arguments.reports:
        print(result.report)
    numpy.savez(folder / "sample.npz", **case.samples[0])
    for peer, code in PEERS.items() if arguments.peers else ():
        path, start = folder / f"{name}.{peer}.onnx", time.perf_counter()
        command = [arguments.peers, "-c", f"import onnx, sys{code}", case.path, path, folder / "sample.npz"]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PATIENCE)
            outcome = None
        except subprocess.TimeoutExpired:
            outcome = "not finished"
        except subprocess.CalledProcessError as error:
            outcome = f"fails: {error.stderr.strip().splitlines()[-1][:150]}" if error.stderr else "crashes"
        seconds = time.perf_counter() - start
        outcome = outcome or measured(path, case)
        print(f"  {peer}: {outcome}; {seconds:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(FILES)}; by default all")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--reports", action="store_true", help="also print castplan's reports")
    parser.add_argument("--keep", type=Path, help="keep the files here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{processor(torch.device('cpu'))}; onnx {onnx.__version__}", flush=True)
    for name in arguments.models or FILES:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, arguments, arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
