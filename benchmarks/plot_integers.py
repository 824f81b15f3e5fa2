"""Plots error against speed, and prints the manual's table, from the figures of integers.py.

python benchmarks/plot_integers.py FIGURES.json docs/error-against-speed.svg

It needs matplotlib.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

COLOURS = {"openvino": "#1f6fb2", "onnxruntime": "#c4610a"}
RUNTIMES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}
LEAST_SHOWN = 1e-4


def speeds_of(files):
    """Against the faster of the two FP32 files."""
    fp32 = min(files[f"{runtime} FP32"]["seconds"] for runtime in RUNTIMES.values())
    return {name: fp32 / file["seconds"] for name, file in files.items()}


def draw(axes, title, files):
    speeds = speeds_of(files)
    for target, colour in COLOURS.items():
        own = {name: file for name, file in files.items() if file["target"] == target}
        points = {name: (max(file["unseen"], LEAST_SHOWN), speeds[name]) for name, file in own.items()}
        ours = sorted(point for name, point in points.items() if "tolerance" in own[name])
        theirs = [point for name, point in points.items() if "tolerance" not in own[name]]
        if ours:
            axes.plot(*zip(*ours, strict=True), "o-", color=colour, label=f"castplan, {RUNTIMES[target]}")
        axes.plot(*zip(*theirs, strict=True), "x", color=colour, label=f"peers, {RUNTIMES[target]}")
    axes.axhline(1, color="#999", linewidth=0.6)
    axes.set(title=title, xscale="log", xlabel="error on unseen inputs")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.spines[["top", "right"]].set_visible(False)


def main(figures, picture):
    runs = {title: run["files"] for title, run in json.loads(Path(figures).read_text()).items()}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "castplan", "font.size": 9})
    figure, (row,) = pyplot.subplots(
        1, len(runs), figsize=(3.2 * len(runs), 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (title, files) in zip(row, runs.items(), strict=True):
        draw(axes, title, files)
        for name, speed in speeds_of(files).items():
            print(
                f"| {title} | {name} | {files[name]['unseen']:.1e} | {speed:.2f} | {files[name]['bytes'] / 1e6:.0f} |"
            )
    row[0].set_ylabel("speed against the fastest FP32 file")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
