"""Error against speed, for castplan's files and the peers', all loaded with the stock loaders.

python benchmarks/integers.py [MODEL ...] [--rows 1 16] [--targets ...] [--json FILE]

It needs NNCF: pip install nncf. A model takes about five minutes for each batch size, on two cores.
"""

import argparse
import contextlib
import io
import json
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from integer_cases import CASES
from integer_peers import File, float_peers, int8_peers

import castplan
from castplan.metrics.outputs import compare
from castplan.process.timing import in_rounds, medians
from castplan.report.text import table
from castplan.worker.session import seconds_per_call

TOLERANCES = (3e-2, 1e-2)
SUFFIXES = {"openvino": ".xml", "onnxruntime": ".onnx", "native": ".pt"}
LEVEL = 0.97


def loaded(file):
    """A function from tensors to a call that gives the first output."""
    if file.target == "native":
        module = torch.jit.load(file.path)
        return lambda batch: lambda: next(iter(module(*batch).values()))
    if file.target == "openvino":
        import openvino

        request = openvino.compile_model(file.path, "CPU", file.load_options or {}).create_infer_request()
        return lambda batch: lambda: request.infer([tensor.numpy() for tensor in batch], share_outputs=True)[0]
    import onnxruntime

    session = onnxruntime.InferenceSession(file.path)
    names = [port.name for port in session.get_inputs()]
    return lambda batch: lambda: session.run(None, dict(zip(names, map(torch.Tensor.numpy, batch), strict=True)))[0]


class Contest:
    def __init__(self, case, folder):
        self.case, self.folder, self.rows, self._calls = case, folder, {}, {}
        batches = {
            "unseen": case.unseen,
            "other sizes": case.other_sizes,
            "other text": list(case.other_kinds.values()),
        }
        self._expected = {kind: [(batch, case.model(*batch)) for batch in own] for kind, own in batches.items()}

    def enter(self, name, file, **facts):
        bind = loaded(file)
        errors = {
            kind: max(
                (compare(expected, torch.as_tensor(bind(batch)()), "auto").error for batch, expected in pairs),
                default=0,
            )
            for kind, pairs in self._expected.items()
        }
        size = (file.path.with_suffix(".bin") if file.target == "openvino" else file.path).stat().st_size
        self.rows[name] = {"target": file.target, "is_int8_peer": file.is_int8, "bytes": size, **errors, **facts}
        self._calls[name] = bind(self.case.unseen[0])

    def enter_ours(self, name, convert):
        start = time.perf_counter()
        result = convert()
        policy = result.plan.policy
        with contextlib.redirect_stderr(io.StringIO()):
            saved = result.save(self.folder / f"castplan-{len(self.rows)}{SUFFIXES[policy.target]}")
        seconds = time.perf_counter() - start
        self.enter(name, File(policy.target, saved.path), tolerance=policy.tolerance, seconds_to_make=seconds)
        return result

    def race(self, rounds):
        timers = {name: partial(seconds_per_call, call, calls=2) for name, call in self._calls.items()}
        for name, seconds in medians(in_rounds(timers, 0, rounds)).items():
            self.rows[name]["seconds"] = seconds

    def outpaced_by(self, peer):
        """Whether none of castplan's files, as exact and in that runtime, keeps up with this peer."""
        theirs = self.rows[peer]
        ours = (row for row in self.rows.values() if row["target"] == theirs["target"] and "tolerance" in row)
        return not any(
            row["tolerance"] <= theirs["unseen"] and LEVEL * row["seconds"] <= theirs["seconds"] for row in ours
        )


def measured(case, peers, targets, folder):
    contest, results = Contest(case, folder), {}
    for target in targets:
        first = partial(castplan.convert, case.model, case.samples, target=target, progress=False)
        results[target] = contest.enter_ours(
            f"castplan {target} {TOLERANCES[0]:.0e}", partial(first, tolerance=TOLERANCES[0])
        )
        contest.enter_ours(
            f"castplan {target} {TOLERANCES[1]:.0e}", partial(results[target].at, tolerance=TOLERANCES[1])
        )
        if target == "native":
            contest.enter_ours("castplan native, floats", partial(first, dtype="float16", tolerance=TOLERANCES[0]))
    for name, file in peers.items():
        contest.enter(name, file)
    contest.race(rounds=1)
    for name, file in peers.items():
        if file.is_int8 and file.target in results and contest.outpaced_by(name):
            at_their_error = partial(results[file.target].at, tolerance=contest.rows[name]["unseen"])
            contest.enter_ours(f"castplan at the error of {name}", at_their_error)
            contest.race(rounds=1)
    contest.race(rounds=5)
    return contest.rows


def lead_over_peers(rows, tolerance):
    ours = (row for row in rows.values() if row.get("tolerance") == tolerance)
    correct = (row for row in rows.values() if "tolerance" not in row and row["unseen"] <= tolerance)
    return min(row["seconds"] for row in correct) / min(row["seconds"] for row in ours)


def show(title, rows):
    fp32 = {"openvino": rows["OpenVINO FP32"]["seconds"], "onnxruntime": rows["ONNX Runtime FP32"]["seconds"]}
    lines = [("file", "unseen", "other sizes", "other text", "ms", "x its FP32", "MB", "seconds to make")]
    for name, row in rows.items():
        errors = (f"{row[kind]:.1e}" for kind in ("unseen", "other sizes", "other text"))
        own = f"{fp32[row['target']] / row['seconds']:.2f}" if row["target"] in fp32 else ""
        making = f"{row['seconds_to_make']:.0f}" if "seconds_to_make" in row else ""
        lines.append((name, *errors, f"{1e3 * row['seconds']:.1f}", own, f"{row['bytes'] / 1e6:.0f}", making))
    leads = ", ".join(f"{lead_over_peers(rows, tolerance):.2f}x at {tolerance:.0e}" for tolerance in TOLERANCES)
    print(f"\n{title}", *table(lines), f"  Against the fastest correct peer: {leads}", sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 1])
    parser.add_argument("--targets", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--json", type=Path, help="where to keep the figures, for plot_integers.py")
    arguments, found = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                peers, plain_seconds = float_peers(case := CASES[name](16), Path(scratch))
                peers |= int8_peers(case, Path(scratch))
            print(*(line for line in printed.getvalue().splitlines() if "fails on" in line), sep="\n")
            for count in arguments.rows:
                (folder := Path(scratch, str(count))).mkdir()
                rows = measured(CASES[name](count), peers, arguments.targets, folder)
                show(f"{name}, batch {count}; a plain export takes {plain_seconds['openvino']:.0f} s", rows)
                found[f"{name}, batch {count}"] = {"plain export": plain_seconds, "files": rows}
                if arguments.json:
                    arguments.json.write_text(json.dumps(found, indent=1))
    for tolerance in TOLERANCES:
        mean = statistics.geometric_mean(lead_over_peers(run["files"], tolerance) for run in found.values())
        print(f"Geometric mean at {tolerance:.0e}: {mean:.2f}x the fastest correct peer")


if __name__ == "__main__":
    main()
