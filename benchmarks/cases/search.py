"""Does an embedder's folder keep FP32's nearest neighbours, and how fast does sentence-transformers encode with it?

The folders are run in Optimum's environment, without castplan, beside the library's own backends and int8 exports.
"""

import csv
import json
import random
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks import ROOT
from benchmarks.manual import small, table
from benchmarks.processes import python_for, quieten
from benchmarks.results import Figures, cpu_features, has_bfloat16, titled
from benchmarks.timing import race, speed, speed_with_quartiles, timed, timer

MODELS = ["sentence-transformers/all-MiniLM-L6-v2"]
OURS, FP32 = "castplan", "torch"
NEIGHBOURS, ENOUGH_KEPT = 10, 0.98
FEWEST_WORDS = 12  # In a passage.


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--passages", type=int, default=1000, help="to search among")
    parser.add_argument("--samples", type=int, default=128, help="other passages, for castplan and for calibration")
    parser.add_argument("--timed", type=int, default=96, help="of the passages, which each round encodes")
    parser.add_argument("--rounds", type=int, default=7)


def passages() -> list[str]:
    """The sentences of Python's own manual, in a random order that is the same in every run."""
    paragraphs = (" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    sentences = {sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", paragraph)}
    prose = sorted(text for text in sentences if len(text.split()) >= FEWEST_WORDS and text[0].isupper())
    return random.Random(0).sample(prose, len(prose))


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    texts = passages()
    if len(texts) < options.samples + options.passages:
        raise ValueError(f"There are only {len(texts)} passages. Ask for fewer.")
    (folder / "samples").mkdir()
    with (samples := folder / "samples" / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts[-options.samples :])])
    command = [sys.executable, "-m", "castplan", "convert", f"hf:{name}", "--samples", samples, "--column", "text"]
    command += ["--metric", "cosine", "--tolerance", "1e-3", "--format", "openvino", "-o", folder / OURS, "--json"]
    made, seconds = timed(partial(subprocess.run, command, stdout=subprocess.PIPE, check=True))

    request = {"name": name, "folder": str(folder), "texts": texts[: options.passages]}
    request |= {"timed_texts": options.timed, "rounds": options.rounds}
    outside = [python_for("optimum"), "-m", __name__]
    done = subprocess.run(outside, input=json.dumps(request), stdout=subprocess.PIPE, text=True, cwd=ROOT, check=True)
    figures = {"passages": options.passages, "timed": options.timed, "seconds_to_make": seconds}
    figures["chosen"] = json.loads(made.stdout)["chosen"]
    yield titled(name.rpartition("/")[2]), figures | {"options": json.loads(done.stdout.splitlines()[-1])}


def report(results: dict[str, Figures]) -> str:
    sections = []
    for title, run in results.items():
        options = run["options"]
        good = [name for name, option in options.items() if name != OURS and option["kept"] >= ENOUGH_KEPT]
        best = max(good, key=lambda name: speed(options[name]["seconds"], options[FP32]["seconds"]))
        rows = [
            [
                f"{name} ({run['chosen']})" if name == OURS else name,
                f"{option['kept']:.3f}",
                small(option["cosine error"]) if option["cosine error"] else 0,
                f"{run['timed'] / min(option['seconds']):.0f}",
                speed_with_quartiles(option["seconds"], options[best]["seconds"]),
            ]
            for name, option in options.items()
        ]
        header = [title, "Ten nearest kept", "Worst 1 - cosine", "Passages a second", f"Speed against {best}"]
        sections.append(table(header, rows))
    return "\n\n".join(sections)


def _encoders(name: str, folder: Path) -> dict[str, Any]:
    import sentence_transformers as library

    load = partial(library.SentenceTransformer, device="cpu")
    encoders = {FP32: load(name), OURS: load(str(folder / OURS), backend="openvino")}
    encoders[FP32].save(stock := str(folder / "stock"))
    encoders |= {backend: load(stock, backend=backend) for backend in ("onnx", "openvino")}
    if has_bfloat16():  # There OpenVINO's default is bfloat16.
        in_fp32 = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}
        encoders["openvino, held to FP32"] = load(stock, backend="openvino", model_kwargs=in_fp32)
    kernels = "avx512_vnni" if "avx512_vnni" in cpu_features() else "avx2"
    library.export_dynamic_quantized_onnx_model(encoders["onnx"], kernels, stock, file_suffix="int8")
    calibration = str(folder / "samples"), "default", "train", "text"
    # The export changes the model that it is given.
    to_export = load(stock, backend="openvino")
    library.export_static_quantized_openvino_model(to_export, None, stock, *calibration, file_suffix="int8")
    for backend, file in {"onnx": "model_int8.onnx", "openvino": "openvino_model_int8.xml"}.items():
        encoders[f"{backend} int8"] = load(stock, backend=backend, model_kwargs={"file_name": f"{backend}/{file}"})
    return encoders


def _nearest(vectors: torch.Tensor) -> torch.Tensor:
    return (vectors @ vectors.T).fill_diagonal_(-1).topk(NEIGHBOURS).indices


def _compared(name: str, folder: str, texts: list[str], timed_texts: int, rounds: int) -> dict[str, Figures]:
    encoders = _encoders(name, Path(folder))
    vectors = {option: torch.tensor(model.encode(texts)).double() for option, model in encoders.items()}
    vectors = {option: torch.nn.functional.normalize(rows) for option, rows in vectors.items()}
    timers = {option: timer(partial(model.encode, texts[:timed_texts])) for option, model in encoders.items()}
    exact, seconds = _nearest(vectors[FP32]), race(timers, rounds)
    return {
        option: {
            "kept": float((_nearest(rows)[:, :, None] == exact[:, None]).any(2).double().mean()),
            "cosine error": float((rows - vectors[FP32]).square().sum(1).max() / 2),
            "seconds": seconds[option],
        }
        for option, rows in vectors.items()
    }


if __name__ == "__main__":
    sys.modules["castplan"] = None
    quieten()
    print("\n" + json.dumps(_compared(**json.load(sys.stdin))))
