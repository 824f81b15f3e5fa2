"""Saves pretrained models in each format, and runs the files on inputs that no search saw, without castplan.

python benchmarks/files.py [MODEL ...] [--formats FORMAT ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers
from real_inputs import MODELS

import castplan

NAMES = {"pt2": "model.pt2", "torchscript": "model.pt", "onnx": "model.onnx", "aoti": "package.pt2"}

# ONNX goes through its own reference evaluator, which keeps every value in its declared type.
JUDGE = """
import pathlib, sys, torch
sys.modules["castplan"] = sys.modules["transformers"] = None
sys.path.insert(0, sys.argv[4])
from loaders import load, load_strictly
from oracle import relative_error
path, format = pathlib.Path(sys.argv[1]), sys.argv[2]
module = load_strictly(path) if format == "onnx" else load(path, format)
with torch.no_grad():
    print(max(relative_error(expected, module(**batch)) for batch, expected in torch.load(sys.argv[3])))
"""


def run(name: str, formats: list[str], folder: Path) -> None:
    model, samples, unseen = MODELS[name]()
    uncached = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    with torch.no_grad():
        torch.save([(batch, dict(model(**batch, **uncached))) for batch in unseen], folder / "unseen.bin")
    result = castplan.convert(model, samples)
    for format in formats:
        path = result.save(folder / NAMES[format], format).path
        arguments = [path, format, folder / "unseen.bin", Path(__file__).parents[1] / "tests"]
        error = float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", JUDGE, *arguments]))
        ratio = path.stat().st_size / sum(weight.nbytes for weight in model.parameters())
        share = f"   {low_share(path):.0%} of the matmul and convolution nodes low" if format == "onnx" else ""
        print(f"{name:<16} {format:<12} error {error:.1e}   size {ratio:.3f} of the FP32 weights{share}", flush=True)


def low_share(path: Path) -> float:
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    dtypes = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
    heavy = [node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Conv", "Einsum")]
    return sum(dtypes[node.output[0]] == onnx.TensorProto.FLOAT16 for node in heavy) / len(heavy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--formats", nargs="+", choices=NAMES, default=list(NAMES))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            run(name, arguments.formats, Path(folder))


if __name__ == "__main__":
    main()
