"""Runs a file in ONNX Runtime, in a fresh process."""

import pickle
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy

from castplan.formats.onnx import runtime_script
from castplan.formats.reloading import run_script


def run_in_fresh_process(path: Path, feeds: Sequence[Mapping[str, numpy.ndarray]]) -> list[list[numpy.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(pickle.dumps(feeds))
        run_script(runtime_script, path, request, reply)
        return pickle.loads(reply.read_bytes())
