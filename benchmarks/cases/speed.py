"""How fast is each target's file at each error, beside the float and int8 files of the stock tools?

The int8 peers need NNCF, and the plot needs matplotlib: pip install ".[benchmarks]".
"""

import itertools
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import castplan
from benchmarks.errors import l2_error, logits_error, usual_size
from benchmarks.manual import small, table
from benchmarks.models import Batch, FirstOutput, load, many_inputs
from benchmarks.peers import Peers, Rival, fast_low_dtypes, opened
from benchmarks.results import WITHOUT_BFLOAT16, Figures, titled
from benchmarks.timing import race, speed, speed_with_quartiles, timed, timer

MODELS = ["all-MiniLM-L6-v2", "distilgpt2", "bert-base-NER", "flan-t5-small", "resnet-50", "distilbert-sst2"]
# For each target: the suffix and format of its file, and the peer that is its runtime's FP32.
TARGETS = {
    "openvino": (".xml", "openvino", "OpenVINO FP32"),
    "onnxruntime": (".onnx", "onnx", "ONNX Runtime FP32"),
    "native": (".pt", "torchscript", "torch FP32"),
    "aoti": (".pt2", "aoti", "AOTInductor FP32"),
}
LEVEL = 0.97  # A file with this share of another's speed is as fast, within the noise.
FLOAT_PLAN = "castplan `native` in float16"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 1], help="batch sizes")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["openvino", "onnxruntime", "native"])
    parser.add_argument("--tolerances", nargs="+", type=float, default=[3e-2, 1e-2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-matching", action="store_true", help="do not convert again at a faster peer's error")
    parser.add_argument("--keep", type=Path, help="keep the peers' files in this folder, and use those that it has")


class Contest:
    """The rivals on one model at one batch size."""

    def __init__(self, model: FirstOutput, unseen: dict[str, list[Batch]], folder: Path) -> None:
        self.files: dict[str, Figures] = {}
        self._folder, self._timers, self._expected = folder, {}, {}
        for kind, batches in unseen.items():
            inputs = [tuple(batch.values()) for batch in batches]
            self._expected[kind] = [(given, *model(*given).values()) for given in inputs]
        self._error = logits_error if "logits" in model(*inputs[0]) else l2_error
        self._usual = usual_size(want for _, want in self._expected["unseen"])

    def enter(self, name: str, rival: Rival, **facts: Any) -> None:
        errors = {
            kind: max(self._error(want, torch.as_tensor(rival.run(given)), self._usual) for given, want in pairs)
            for kind, pairs in self._expected.items()
        }
        self._timers[name] = timer(partial(rival.run, self._expected["unseen"][0][0]))
        self.files[name] = {"target": rival.target, "bytes": rival.bytes, "seconds": [self._timers[name]()]}
        self.files[name] |= {"has_integers": rival.has_integers, **errors, **facts}

    def enter_ours(self, name: str, convert: Callable[[], castplan.Conversion]) -> castplan.Conversion:
        result, converting = timed(convert)
        target, tolerance = result.plan.policy.target, result.plan.policy.tolerance
        suffix, format, _ = TARGETS[target]
        saved, saving = timed(partial(result.save, self._folder / f"castplan-{len(self.files)}{suffix}", format))
        self.enter(name, opened(target, saved.path), tolerance=tolerance, seconds_to_make=converting + saving)
        return result

    def race(self, rounds: int) -> None:
        for name, seconds in race(self._timers, rounds).items():
            self.files[name]["seconds"] = seconds


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    pretrained = load(name)
    calibration = many_inputs(pretrained, 16)[0].samples
    model = FirstOutput(pretrained, list(calibration[0]))
    (kept := (options.keep or folder) / Path(name).name).mkdir(parents=True, exist_ok=True)
    peers = Peers(model, calibration, kept)
    for rows in options.rows:
        (samples, unseen), others = many_inputs(pretrained, rows)
        (own := folder / f"batch-{rows}").mkdir()
        contest = Contest(model, {"unseen": unseen, **others}, own)
        for target in options.targets:
            for peer, rival in peers.of(target, unseen[0]).items():
                contest.enter(peer, rival)
            enter_target(
                contest, partial(castplan.convert, model, _positional(samples), target=target), target, options
            )
        contest.race(options.rounds)
        title = titled(f"{Path(name).name}, batch {rows}")
        figures = {"model": title, "tolerances": options.tolerances}
        figures |= {"files": contest.files, "failed peers": peers.failures, "takes text": "input_ids" in model.names}
        figures["unmatched"] = options.no_matching
        figures["plain export"] = peers.plain_seconds() if {"openvino", "onnxruntime"} & {*options.targets} else {}
        yield f"{figures['model']}, in {' and '.join(options.targets)}", figures


def enter_target(contest: Contest, convert: Callable[..., Any], target: str, options: Namespace) -> None:
    first, *others = options.tolerances
    result = contest.enter_ours(_name_at(target, first), partial(convert, tolerance=first, progress=False))
    for tolerance in others:
        contest.enter_ours(_name_at(target, tolerance), partial(result.at, tolerance=tolerance))
    if target == "native" and not fast_low_dtypes():
        contest.enter_ours(FLOAT_PLAN, partial(convert, dtype="float16", tolerance=first, progress=False))
    int8 = {name: file for name, file in contest.files.items() if file["has_integers"] and file["target"] == target}
    if int8 and not options.no_matching:
        contest.race(2)
        # A file that matches a more exact peer may be fast enough for the less exact ones too.
        for name, peer in sorted(int8.items(), key=lambda item: item[1]["unseen"]):
            best = _fastest(_ours(contest.files, target, peer["unseen"]))
            if not best or LEVEL * statistics.median(best["seconds"]) > statistics.median(peer["seconds"]):
                contest.enter_ours(f"castplan at the error of {name}", partial(result.at, tolerance=peer["unseen"]))


def report(results: dict[str, Figures]) -> str:
    parts = []
    for heading, lacks_bfloat16 in {"With bfloat16": False, "Without bfloat16": True}.items():
        titles = sorted((title for title in results if (WITHOUT_BFLOAT16 in title) == lacks_bfloat16), key=str.lower)
        parts += [f"**{heading}**", *_report_for_one_cpu({title: results[title] for title in titles})] if titles else []
    return "\n\n".join(filter(None, parts))


def _report_for_one_cpu(results: dict[str, Figures]) -> list[str]:
    targets = [target for target in TARGETS if any(_ours(run["files"], target, 1) for run in results.values())]
    header = ["Model", "Batch", "Tolerance", *(f"`{target}`" for target in targets), "Our fastest against all peers"]
    # The cells of a row are lists by batch size, and its targets may come from several runs.
    leads: dict[tuple[str, float], dict[str | None, dict[str, str]]] = {}
    for run in results.values():
        model, batch = _model_and_batch(run)
        for limit, target in itertools.product(run["tolerances"], [*targets, None] if run["plain export"] else targets):
            if cell := _lead(run, limit, target):
                leads.setdefault((model, limit), {}).setdefault(target, {})[batch] = cell
    rows = []
    for (model, limit), own in sorted(leads.items(), key=lambda item: (item[0][0].lower(), item[0][1])):
        batches = sorted({batch for cells in own.values() for batch in cells}, key=int)
        cells = [[own[t].get(batch, "none") for batch in batches] if t in own else [] for t in (*targets, None)]
        rows.append([model, ", ".join(batches), small(limit), *map(", ".join, cells)])
    results = {title: run for title, run in results.items() if run["plain export"]} or results
    means = " ".join(filter(None, (_means(results, limit) for limit in sorted({limit for _, limit in leads}))))
    by_model = itertools.groupby(results.values(), lambda run: _model_and_batch(run)[0])
    worst = ["Model", "Worst error over the tolerance", "On other text", "Least speed at an int8 peer's error"]
    summaries = ([model, *_summary(list(runs))] for model, runs in by_model)
    return [table(header, rows), means, table([*worst, "Time to make, in plain exports"], summaries)]


def details(results: dict[str, Figures]) -> str:
    header = ["File", "Error", "At other sizes", "On other text", "Speed", "Against its runtime's FP32", "MB"]
    header += ["Ours at its error, against it", "Time to make"]
    parts = []
    for title, run in results.items():
        failures = [f"{name} fails on this model: `{why}`" for name, why in run["failed peers"].items()]
        parts += [title, table(header, (_row(run, name) for name in run["files"])), *failures]
    return "\n\n".join(parts)


def plot(results: dict[str, Figures], folder: Path) -> None:
    from matplotlib import pyplot, ticker

    runtimes = {"openvino": ("OpenVINO", "#1f6fb2"), "onnxruntime": ("ONNX Runtime", "#c4610a")}
    runs = [results[title] for title in sorted(results, key=str.lower) if results[title]["plain export"]]
    runs = [run for run in runs if WITHOUT_BFLOAT16 not in run["model"]] or runs
    runs = ([run for run in runs if not _short_title(run).endswith(", batch 1")] or runs)[:6]
    if not runs:
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "castplan", "font.size": 9})
    columns, rows = min(len(runs), 3), (len(runs) + 2) // 3
    figure = pyplot.figure(figsize=(3.2 * columns, 0.6 + 3 * rows), layout="constrained")
    legend = {}
    for number, run in enumerate(runs, 1):
        axes = figure.add_subplot(rows, columns, number, title=run["model"], xscale="log")
        for target, (runtime, colour) in runtimes.items():
            for who, style in {"castplan": "o-", "peers": "x"}.items():
                files = [file for file in run["files"].values() if ("tolerance" in file) == (who == "castplan")]
                files = sorted((file for file in files if file["target"] == target), key=lambda file: file["unseen"])
                errors = [max(file["unseen"], 1e-4) for file in files]  # FP32 would lie far to the left.
                speeds = [speed(file["seconds"], _fastest_fp32(run)["seconds"]) for file in files]
                (legend[f"{who}, {runtime}"],) = axes.plot(errors, speeds, style, color=colour)
        axes.axhline(1, color="#999", linewidth=0.6)
        axes.set(xlabel="error on unseen inputs", ylabel="speed against the fastest FP32 file")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(folder / "error-against-speed.svg", metadata={"Date": None})


def _positional(batches: list[Batch]) -> list[tuple[torch.Tensor, ...]]:
    return [tuple(batch.values()) for batch in batches]


def _short_title(run: Figures) -> str:
    return run["model"].removesuffix(WITHOUT_BFLOAT16)


def _model_and_batch(run: Figures) -> tuple[str, str]:
    model, _, batch = _short_title(run).rpartition(", batch ")
    return model, batch


def _name_at(target: str, tolerance: float) -> str:
    return f"castplan `{target}` at {small(tolerance)}"


def _fastest(files: list[Figures]) -> Any:
    return min(files, key=lambda file: statistics.median(file["seconds"]), default=None)


def _ours(files: dict[str, Figures], target: str, tolerance: float) -> list[Figures]:
    return [file for file in files.values() if file["target"] == target and file.get("tolerance", 1e9) <= tolerance]


def _fastest_fp32(run: Figures) -> Figures:
    return _fastest([run["files"][name] for _, _, name in TARGETS.values() if name in run["files"]])


def _made_for(run: Figures, tolerance: float, target: str | None) -> list[Figures]:
    names = (_name_at(own, tolerance) for own in TARGETS if target in (own, None))
    return [run["files"][name] for name in names if name in run["files"]]


def _duel(run: Figures, tolerance: float, target: str | None) -> tuple[list[float], list[float]] | None:
    """The times of our fastest correct file and of the fastest correct peer, in one runtime or in all."""
    ours = [file for file in _made_for(run, tolerance, target) if file["unseen"] <= tolerance]
    peers = [file for file in run["files"].values() if "tolerance" not in file and target in (file["target"], None)]
    correct = [file for file in peers if file["unseen"] <= tolerance]
    return (_fastest(ours)["seconds"], _fastest(correct)["seconds"]) if ours else None


def _lead(run: Figures, tolerance: float, target: str | None) -> str:
    if duel := _duel(run, tolerance, target):
        return f"{speed(*duel):.2f}" if target else speed_with_quartiles(*duel)
    return "**Miss**" if _made_for(run, tolerance, target) else ""


def _means(results: dict[str, Figures], tolerance: float) -> str:
    runs = [run for run in results.values() if run["takes text"] and tolerance in run["tolerances"]]
    runs = [run for run in runs if _duel(run, tolerance, None)]  # A miss has no speed to count.
    ratios = {"the fastest correct peer": [speed(*_duel(run, tolerance, None)) for run in runs if run["plain export"]]}
    baselines = [(target, fp32) for target, (_, _, fp32) in TARGETS.items()] + [("native", FLOAT_PLAN)]
    for target, baseline in baselines:
        duels = ((_duel(run, tolerance, target), run["files"][baseline]) for run in runs if baseline in run["files"])
        ratios[baseline] = [speed(duel[0], other["seconds"]) for duel, other in duels if duel]
    means = [f"{statistics.geometric_mean(own):.2f} against {baseline}" for baseline, own in ratios.items() if own]
    return f"At {small(tolerance)}, the geometric mean on text, without misses, is {', '.join(means)}." if means else ""


def _match(run: Figures, peer: Figures) -> float | None:
    """The speed of our fastest file whose tolerance is within an int8 peer's error, against that peer."""
    was_matched = peer["has_integers"] and not run.get("unmatched")
    ours = _fastest(_ours(run["files"], peer["target"], peer["unseen"])) if was_matched else None
    return speed(ours["seconds"], peer["seconds"]) if ours else None


def _summary(runs: list[Figures]) -> list[str]:
    """The worst of one model's figures, at any batch size."""
    ours = [file for run in runs for file in run["files"].values() if "tolerance" in file]
    errors = [max(file["unseen"], file["other sizes"]) / file["tolerance"] for file in ours]
    on_other_text = [file["other text"] / file["tolerance"] for file in ours if "other text" in file]
    matches = list(filter(None, (_match(run, file) for run in runs for file in run["files"].values())))
    making = [
        file["seconds_to_make"] / seconds
        for run in runs
        for target, seconds in run["plain export"].items()
        for file in _made_for(run, run["tolerances"][0], target)
    ]
    worst = [f"{pick(own):.2f}" if own else "" for pick, own in ((max, errors), (max, on_other_text), (min, matches))]
    return [*worst, f"{min(making):.0f} to {max(making):.0f}" if making else ""]


def _row(run: Figures, name: str) -> list[str]:
    file, files = run["files"][name], run["files"]
    errors = [small(file[kind]) if kind in file else "" for kind in ("unseen", "other sizes", "other text")]
    errors[0] += " **(a miss)**" if file["unseen"] > file.get("tolerance", float("inf")) else ""
    speeds = [
        speed(file["seconds"], fp32["seconds"]) for fp32 in (_fastest_fp32(run), files[TARGETS[file["target"]][2]])
    ]
    making = f"{file['seconds_to_make']:.0f} s" if "tolerance" in file else ""
    cells = [*errors, *(f"{ratio:.2f}" for ratio in speeds), f"{file['bytes'] / 1e6:.0f}"]
    return [name, *cells, f"{match:.2f}" if (match := _match(run, file)) else "", making]
