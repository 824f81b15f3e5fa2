"""Is a language model's OpenVINO folder more exact than Optimum's of the same size, and as fast in OpenVINO GenAI?

It needs `make optimum genai`. OPTIMUM_PYTHON and GENAI_PYTHON may name other environments.
"""

import json
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import castplan
from benchmarks.errors import kl_divergence, logits_error
from benchmarks.manual import small, table
from benchmarks.models import TOKENS, Encoder, checkpoint_of, load
from benchmarks.plain_folders import PlainFolder
from benchmarks.processes import in_environment, python_for
from benchmarks.results import Figures, titled
from benchmarks.texts import paragraphs
from benchmarks.timing import speed_with_quartiles, timed

MODELS = ["distilgpt2", "SmolLM2-135M"]
TOLERANCE, STEPS = 1e-2, 32
REAL_TEXTS, CONTINUATIONS = 16, 4
FLOAT16, INT8, INT4, AWQ = (f"Optimum {kind}" for kind in ("float16", "int8", "int4", "int4 with AWQ"))
DEFAULT, AT_INT8, AT_INT4 = "castplan by default", "castplan at int8's size", "castplan at int4's size"
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}


def add_options(parser: ArgumentParser) -> None:
    parts = ["default", "sizes"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts, help="with none, only the peers are made")
    parser.add_argument("--samples", type=int, default=32, help="the prompts that every tool calibrates on")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="keep the peers' folders here, and use those that are there")


def weight_bytes_in(path: Path) -> int:
    return (path / "openvino_model.bin").stat().st_size


def optimum_folders(name: str, prompts: list[str], kept: Path, with_int4: bool) -> dict[str, Figures]:
    """Only int8 is timed. The 4-bit ones start from the float16 folder, which saves two exports."""

    def folder(label: str, source: object, weights: dict[str, Any] | None) -> Figures:
        path = kept / label.replace(" ", "-")
        if not (note := path.with_suffix(".json")).exists():
            made = in_environment("optimum", "export_with_optimum", source=source, path=path, weights=weights)
            note.write_text(json.dumps(made))
        untimed = {} if label == INT8 else {"seconds_to_make": None}
        return json.loads(note.read_text()) | untimed | {"path": path, "options": {}}

    checkpoint = checkpoint_of(name)
    folders = {FLOAT16: folder(FLOAT16, checkpoint, None), INT8: folder(INT8, checkpoint, {"bits": 8})}
    folders[f"{FLOAT16}, with FP32 arithmetic and a float16 cache"] = folders[FLOAT16] | {"options": EXACT}
    if with_int4:
        # Otherwise a layer whose width is no multiple of 128 is refused, or left in floats.
        int4 = {"bits": 4, "group_size": 128, "ratio": 1.0, "group_size_fallback": "adjust"}
        calibrated = {"quant_method": "awq", "scale_estimation": True, "dataset": prompts, "tokenizer": checkpoint}
        folders[INT4] = folder(INT4, folders[FLOAT16]["path"], int4)
        folders[AWQ] = folder(f"{AWQ} on {len(prompts)}", folders[FLOAT16]["path"], int4 | calibrated)
    return folders


def our_folders(
    model: Any, samples: list[Any], peers: dict[str, Figures], parts: list[str], folder: Path
) -> tuple[dict[str, Figures], dict[str, str]]:
    """With them come castplan's refusals, which the report names, so that one does not cost the other figures."""
    folders, refusals = {}, {}

    def add(label: str, convert: Callable[[], castplan.Conversion]) -> castplan.Conversion | None:
        try:
            result, converting = timed(convert)
            saved, saving = timed(partial(result.save, folder / f"castplan-{len(folders)}", "openvino"))
        except castplan.CastplanError as error:
            refusals[label] = " ".join(str(error).split())
            return None
        folders[label] = {"seconds_to_make": converting + saving, "path": saved.path, "options": {}}
        return result

    convert = partial(castplan.convert, model, samples, task="generate", target="openvino", progress=False)
    if "default" in parts:
        add(DEFAULT, convert)
    if "sizes" in parts:
        int8, *int4 = (weight_bytes_in(peers[label]["path"]) for label in (INT8, INT4, AWQ))
        if result := add(AT_INT8, partial(convert, metric="kl", tolerance=None, max_size=int8)):
            add(AT_INT4, partial(result.at, max_size=min(int4)))
    return folders, refusals


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    python_for("genai")  # If it is missing, that should show before the long steps.
    model, english = load(name, keeps_cache=True), paragraphs()
    encoder, rows = Encoder(model), max(options.samples // 4, 1)
    samples = [encoder.texts(english[start : start + rows], TOKENS) for start in range(0, options.samples, rows)]
    prompts = [encoder.tokenizer.decode(row) for batch in samples for row in batch["input_ids"]]
    (kept := (options.keep or folder).resolve() / Path(name).name).mkdir(parents=True, exist_ok=True)
    folders = optimum_folders(name, prompts, kept, with_int4=options.parts != ["default"])
    if not options.parts:
        return
    ours, refusals = our_folders(model, samples, folders, options.parts, folder)
    folders |= ours

    # The first rows are real text, for KL. The last are FP32's own continuations, which is what a tolerance is about.
    unseen = english[-2 * (REAL_TEXTS + CONTINUATIONS) :]
    tokens = encoder.texts(list(map(" ".join, zip(unseen[::2], unseen[1::2], strict=True))), TOKENS + STEPS)[
        "input_ids"
    ]
    starts, greedily = tokens[REAL_TEXTS:, :TOKENS], {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    tokens[REAL_TEXTS:] = model.generate(starts, attention_mask=torch.ones_like(starts), do_sample=False, **greedily)
    want = model(tokens, use_cache=False).logits[:, TOKENS - 1 :].transpose(0, 1)
    for own in folders.values():
        got = PlainFolder(own["path"], own["options"]).stepwise(tokens, TOKENS)
        real, continued = ((want[:, part], got[:, part]) for part in (slice(REAL_TEXTS), slice(REAL_TEXTS, None)))
        own |= {"kl": kl_divergence(*real), "top1": float((real[0].argmax(-1) == real[1].argmax(-1)).float().mean())}
        own |= {"error": logits_error(*continued), "bytes": weight_bytes_in(own["path"])}

    loads = {label: (own.pop("path"), own["options"]) for label, own in folders.items()}
    request = {"folders": loads, "prompt": tokens[0, :TOKENS].tolist(), "tokens": STEPS, "rounds": options.rounds}
    decoded = in_environment("genai", "decode_in_genai", **request)
    figures = {"model": titled(Path(name).name), "genai": decoded["version"]}
    figures |= {"samples": options.samples, "refusals": refusals}
    figures["folders"] = {label: own | decoded["times"][label] for label, own in folders.items()}
    yield f"{figures['model']}: {' and '.join(options.parts)}", figures


def report(results: dict[str, Figures]) -> str:
    rows, refusals = [], []
    for run in results.values():
        folders = run["folders"]
        refusals += [f"For {run['model']}, {label} is refused: {why}" for label, why in run["refusals"].items()]
        correct = [label for label, own in folders.items() if "made_by" in own and own["error"] <= TOLERANCE]
        fastest = sorted(correct, key=lambda label: statistics.median(folders[label]["seconds"]))[:1]
        for ours, theirs in [*((DEFAULT, peer) for peer in fastest), (AT_INT8, INT8), (AT_INT4, INT4), (AT_INT4, AWQ)]:
            if ours in folders:
                labels = ours.removeprefix("castplan "), theirs.removeprefix("Optimum ")
                rows.append([run["model"], *labels, *_duel(folders[ours], folders[theirs], folders[INT8])])
    header = ["Model", "castplan", "Optimum", "MB", "KL", "Speed", "Time to make, in Optimum's int8 exports"]
    tools = {f"OpenVINO GenAI {run['genai']}, {run['folders'][INT8]['made_by']}" for run in results.values()}
    return "\n\n".join([table(header, rows), *refusals, f"The tools are {'; '.join(sorted(tools))}."])


def details(results: dict[str, Figures]) -> str:
    header = ["Model", "Folder", "MB", "KL", "Top-1 kept", "Error", "Tokens a second", "First token", "Time to make"]
    runs = results.values()
    return table(header, ([run["model"], label, *_cells(own)] for run in runs for label, own in run["folders"].items()))


def _duel(ours: Figures, theirs: Figures, int8: Figures) -> list[str]:
    return [
        f"{ours['bytes'] / 1e6:.0f} / {theirs['bytes'] / 1e6:.0f}",
        f"{small(ours['kl'])} / {small(theirs['kl'])}",
        speed_with_quartiles(ours["seconds"], theirs["seconds"]),
        f"{ours['seconds_to_make'] / int8['seconds_to_make']:.1f}",
    ]


def _cells(folder: Figures) -> list[str]:
    making = folder["seconds_to_make"]
    return [
        f"{folder['bytes'] / 1e6:.0f}",
        small(folder["kl"]),
        f"{folder['top1']:.1%}",
        small(folder["error"]),
        f"{1 / statistics.median(folder['seconds']):.1f}",
        f"{folder['first_token'] * 1e3:.0f} ms",
        f"{making:.0f} s" if making else "",
    ]
