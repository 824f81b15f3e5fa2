"""Does each node case that the onnx package generates convert, and give what it gave in ONNX Runtime?"""

import functools
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import castplan
from benchmarks.manual import table
from benchmarks.results import Figures
from castplan.worker.process import Worker

MODELS = ["test_"]  # A name selects the cases that have it in theirs.
RIGHT, NOT_RUN = "right", "not run by ONNX Runtime"
_TOLERANCE = 1e-2


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def outputs_of(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def is_close(want, got):
    if isinstance(want, list):
        return len(want) == len(got) and all(map(is_close, want, got))
    if not isinstance(want, numpy.ndarray):
        return want == got
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    if want.dtype.kind != "f":
        return numpy.array_equal(want, got)
    finite = numpy.isfinite(want)
    difference = numpy.linalg.norm(numpy.float64(got[finite]) - want[finite])
    is_near = difference <= _TOLERANCE * numpy.linalg.norm(numpy.float64(want[finite]))
    return is_near and numpy.array_equal(want[~finite], got[~finite], equal_nan=True)


def outcome_of(case, folder):
    """One of the two constants, or a text that starts with "refused" or "WRONG"."""
    given = (onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0])
    given = (numpy.asarray(value) if isinstance(value, numpy.generic) else value for value in given)
    feeds = dict(zip((value.name for value in case.model.graph.input), given, strict=False))
    onnx.save(case.model, source := folder / "case.onnx")
    present = {name: value for name, value in feeds.items() if value is not None}
    try:
        expected = outputs_of(source, present)
    except Exception:
        return NOT_RUN
    try:
        with redirect_stderr(StringIO()):
            saved = castplan.convert(source, feeds).save(folder / "result.onnx")
    except castplan.CastplanError as error:
        return f"refused: {error}"
    actual = outputs_of(saved.path, present)
    return RIGHT if is_close(expected, actual) else "WRONG"


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    counts = Counter()
    # A new process for each file would take most of the time.
    with patch("castplan.api.saving.Worker", lambda: Worker(in_process=True)):
        for case in (case for case in node_cases().values() if name in case.name):
            try:
                outcome = outcome_of(case, folder)
            except Exception as error:
                outcome = f"CRASHED: {error!r}"
            counts[outcome.partition(":")[0]] += 1
            if outcome not in (RIGHT, NOT_RUN):
                print(case.name, outcome[:300], flush=True)
    yield name, counts


def report(results: dict[str, Figures]) -> str:
    return table(["Outcome", "Cases"], sum(map(Counter, results.values()), Counter()).most_common())
