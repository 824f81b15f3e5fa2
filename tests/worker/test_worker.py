"""The worker process, with real runtimes and real crashes."""

import logging
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models import Mlp
from oracle import relative_error

import castplan
from castplan.backends.runtimes import Declared, runtimes_for
from castplan.inputs.samples import Batch
from castplan.process.timing import in_rounds
from castplan.worker.process import RunError, Worker
from castplan.worker.session import seconds_per_call

pytestmark = [pytest.mark.lengthy, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

OPERATORS = '''
import os, signal, time, torch

@torch.library.custom_op("worker_test::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    """The first value chooses what happens."""
    os.write(1, b"noise on standard output\\n")
    if x[0] == 1:
        os.abort()
    if x[0] == 2:
        time.sleep(600)
    return x + 1
'''


class Acting(torch.nn.Module):
    def forward(self, x):
        return torch.ops.worker_test.act(x)


class Noisy(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


@pytest.fixture
def worker(caplog, new_workers):
    caplog.set_level(logging.DEBUG, "castplan")
    with Worker() as worker:
        yield worker


@pytest.fixture(scope="module")
def acting_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    (folder / "worker_operators.py").write_text(OPERATORS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        __import__("worker_operators")
        torch.jit.script(Acting()).save(folder / "acting.pt")
        yield folder / "acting.pt"


def opened(format, path, worker):
    return runtimes_for(format, path, {})[0].open(path, {}, worker)


def process_id(caplog):
    return int(re.findall(r"Started the worker, process (\d+)", caplog.text)[-1])


def call(*values):
    return Batch((torch.tensor(values),), {})


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the child's libraries from /proc")
def test_one_worker_holds_several_files_and_loads_only_what_they_need(worker, tmp_path, caplog):
    model, x = Mlp(), torch.randn(4, 16)
    result = castplan.convert(model, x)
    paths = {format: result.save(tmp_path / format, format).path for format in ("onnx", "tvm")}
    sessions = [
        runtime.open(path, {}, worker) for format, path in paths.items() for runtime in runtimes_for(format, path, {})
    ]
    assert [each.runtime.how for each in sessions] == ["in ONNX Runtime", "with strict rounding", "on this machine"]
    for session in sessions:
        assert session.inputs == [Declared("x", torch.float32)]
        outputs = session.run(session.arrange([x]))
        assert 0 < relative_error(model(x), outputs["output"] if isinstance(outputs, dict) else outputs[0]) < 1e-2
        assert 0 < session.time(session.arrange([x])) < float("inf")
    with pytest.raises(RunError, match="invalid dimensions"):
        sessions[0].run(Batch((torch.randn(4, 3),), {}))
    libraries = Path(f"/proc/{process_id(caplog)}/maps").read_text()
    assert "onnxruntime" in libraries
    assert "libtorch" not in libraries


def test_castplan_cannot_be_imported_while_a_file_loads(worker, tmp_path):
    torch.export.save(torch.export.export(Noisy(), (torch.ones(2),)), tmp_path / "m.pt2")
    session = opened("pt2", tmp_path / "m.pt2", worker)
    assert session.run(call(1.0, 2.0)).equal(session.run(call(1.0, 2.0)))  # Every run has the same seed.
    with pytest.raises(castplan.CastplanError, match="castplan"):
        session.run(Batch((castplan.ToleranceError(),), {}))


def test_a_crash_names_the_signal_and_the_worker_starts_again(worker, acting_file, caplog):
    assert not worker.register(["worker_test::act"], [])
    assert worker.register(["worker_test::act"], ["worker_operators"])
    session = opened("torchscript", acting_file, worker)
    assert session.run(call(0.0)).tolist() == [1.0]  # What the operator prints does not reach the pipe.
    with pytest.raises(castplan.CastplanError, match=r"crashed.*SIGABRT.*\n.*custom operators"):
        session.run(call(1.0))
    assert "noise on standard output" in caplog.text

    with pytest.raises(castplan.CastplanError, match="no longer open"):
        session.run(call(0.0))
    with pytest.raises(RunError, match="Unknown builtin op"):
        opened("torchscript", acting_file, worker)
    os.kill(process_id(caplog), signal.SIGKILL)
    with pytest.raises(castplan.CastplanError, match="SIGKILL"):
        opened("torchscript", acting_file, worker)


INTERRUPTED = """
import os, signal, sys, threading, pathlib, psutil, torch
from castplan.backends.runtimes import runtimes_for
from castplan.worker.process import Worker
from castplan.inputs.samples import Batch

# A shell starts its background jobs with SIGINT ignored, and the tests may be one of them.
signal.signal(signal.SIGINT, signal.default_int_handler)
path, worker = pathlib.Path(sys.argv[1]), Worker()
sys.path.append(str(path.parent))
worker.register([], ["worker_operators"])
session = runtimes_for("torchscript", path, {})[0].open(path, {}, worker)
print(len(psutil.Process().children()))
try:
    threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    session.run(Batch((torch.tensor([2.0]),), {}))
except KeyboardInterrupt:
    print(len(psutil.Process().children()))
"""


def test_ctrl_c_leaves_no_child_behind(acting_file):
    """It has a process of its own, so that the signal cannot reach the one that runs the tests."""
    done = subprocess.run([sys.executable, "-c", INTERRUPTED, acting_file], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["1", "0"], done.stderr


def test_rounds_rotate():
    order = []

    def timer(name, seconds):
        order.append(name)
        return seconds

    timers = {"a": partial(timer, "a", 1.0), "b": partial(timer, "b", 2.0)}
    assert in_rounds(timers, seconds=0, fewest_rounds=4) == {"a": [1.0] * 4, "b": [2.0] * 4}
    assert "".join(order) == "abbaabba"


@pytest.mark.parametrize(("durations", "expected"), [([0.25, 0.125, 4, 0.0625], 0.125), ([2], 2)])
def test_a_round_repeats_only_short_calls(durations, expected, monkeypatch):
    waiting, done = list(durations), []
    clock = SimpleNamespace(sleep=lambda _: None, perf_counter=lambda: sum(done))
    monkeypatch.setattr("castplan.worker.session.time", clock)
    assert seconds_per_call(lambda: done.append(waiting.pop(0))) == expected
    assert done == durations
