"""What only a GPU, a Mac or Windows would show, as far as it can be shown without one."""

import gc
import os
import platform
import stat
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from models import Mlp, Wrapped, noise
from oracle import error_of, watch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import castplan
from castplan import CastplanError
from castplan.backends.writing.formats import FORMATS
from castplan.base.files import drafting
from castplan.core.precisions import FLOAT16_WEIGHTS
from castplan.fx.module import parts_of
from castplan.fx.recurrent import recurrent_layers
from castplan.kernels.registry import KERNELS
from castplan.metrics.outputs import compare
from castplan.process._compat import autocast_is_on
from castplan.process.devices import with_float64
from castplan.process.probing import CheckedFirst
from castplan.process.tf32 import true_fp32

pytestmark = pytest.mark.lengthy

BACKENDS = torch.backends
NEWER = BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv


def switches():
    def older(read):
        try:
            return read()
        except RuntimeError:
            return "mixed"

    readers = torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32
    return [*(each.fp32_precision for each in NEWER), *map(older, readers)]


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: setattr(BACKENDS.cudnn, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: [setattr(each, "fp32_precision", "tf32") for each in NEWER[:2]],
        lambda: [setattr(each, "fp32_precision", "tf32") for each in (BACKENDS, BACKENDS.cudnn, *NEWER)],
    ],
)
def test_tf32_is_off_while_judging_and_as_it_was_afterwards(turn_on):
    seen = []
    with true_fp32():  # This puts torch's own settings back for the other tests.
        turn_on()
        before = switches()
        castplan.convert(Mlp(), noise(4, 16), metric=lambda *_: seen.append(switches()) or 0.0)
        assert switches() == before
    assert seen[0] == [*["ieee"] * len(NEWER), "highest", False] != before


class Failing(TorchDispatchMode):
    """A device that fails on the kernels that `fails` picks."""

    def __init__(self, error, fails):
        super().__init__()
        self.error, self.fails = error, fails

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.addmm.default and type(args[1]) is torch.Tensor and self.fails(args[1]):
            raise self.error
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "ran out of memory.*smaller batches"),
        (RuntimeError("CUDA error: device-side assert triggered"), "assertion failed on the GPU.*on the CPU"),
    ],
)
@pytest.mark.parametrize("fails", [lambda x: x.dtype == torch.float16, lambda x: len(x) != 4, lambda x: True])
def test_a_failing_device_is_an_error_and_never_a_pin_or_a_limit(error, message, fails):
    with pytest.raises(CastplanError, match=message), Failing(error, fails):
        castplan.convert(Mlp(), noise(4, 16))


TABLE, FAR = torch.randn(4, 3), torch.tensor([1, 4])
INDEXING = {
    "embedding": lambda index: functional.embedding(index, TABLE),
    "index": lambda index: TABLE.T[:, index],
    "index_select": lambda index: TABLE.index_select(0, index),
    "gather": lambda index: TABLE.gather(0, index[:, None]),
    "index_put_": lambda index: TABLE.clone().index_put_((index,), torch.ones(3)),
    "scatter_add": lambda index: TABLE.scatter_add(0, index[:, None], TABLE),
    "nll_loss_forward": lambda index: functional.cross_entropy(TABLE.T[:2], index),
    "binary_cross_entropy": lambda index: functional.binary_cross_entropy(index / 3, index / 4),
}


@pytest.mark.parametrize("kernel", INDEXING)
def test_a_made_up_index_never_reaches_its_kernel(kernel):
    class Reached(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reached.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    reached = []
    with Reached(), CheckedFirst():
        with pytest.raises((IndexError, RuntimeError)):
            INDEXING[kernel](FAR)
        assert kernel not in reached
        INDEXING[kernel](FAR - 1)
    assert kernel in reached


def test_a_branch_is_checked_too_and_still_runs_afterwards():
    def lookup(index):
        return torch.cond(index.sum() > 0, lambda i: TABLE[i] * 2, lambda i: TABLE[i] * 3, (index,))

    with CheckedFirst():
        assert torch.equal(lookup(FAR - 1), TABLE[FAR - 1] * 2)
        with pytest.raises(IndexError, match="An index is out of range"):
            lookup(FAR)
    assert torch.equal(lookup(-FAR), TABLE[-FAR] * 3)


def test_a_metric_gets_both_sides_on_one_device(monkeypatch):
    monkeypatch.setattr("castplan.metrics.outputs._compare_output", lambda *_: None)
    monkeypatch.setattr("castplan.metrics.outputs._answers", lambda *_: None)  # The meta device has no data.
    seen = []
    compare(torch.ones(2, device="meta"), torch.ones(2), lambda *sides: seen.extend(each.device for each in sides) or 0)
    assert seen == [torch.device("meta")] * 2


def test_moving_keeps_weights_tied():
    model = Wrapped(lambda m, x: m.second(m.first(x) + m.shift) + m.same, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    model.second.weight = model.first.weight
    model.register_buffer("shift", torch.randn(8))
    model.register_buffer("same", model.shift)
    module = castplan.convert(model, noise(4, 8)).module.to("meta")
    assert module.first.weight is module.second.weight
    assert module.shift is module.same
    assert module.shift.is_meta


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=4), nn.GRU(6, 8, bias=False), nn.RNN(6, 8, 3)],
)
def test_cudnn_would_be_told_what_the_layer_itself_tells_it(layer):
    parts = parts_of(castplan.convert(Wrapped(lambda m, x: m.layer(x)[0], layer=layer), noise(3, 5, 6)).module)
    ((weights, layout),) = recurrent_layers(parts.code.graph, [each.tensor for each in parts.weights])
    assert [each.shape for each in weights] == [each.shape for each in layer.parameters()]
    each_layer = (4 if layer.bias else 2) + (layer.proj_size > 0)
    sizes = layer.input_size, layer.mode, layer.hidden_size, layer.proj_size, layer.num_layers
    assert layout == (each_layer, *sizes, layer.batch_first, layer.bidirectional)


def test_the_gpu_build_of_onnx_runtime_is_never_overwritten(tmp_path, monkeypatch):
    assert FORMATS["onnx"].install_command == 'pip install ".[onnx]"'
    (tmp_path / "onnxruntime_gpu-1.22.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert FORMATS["onnx"].install_command == 'pip install ".[onnx-gpu]"'


def test_fbgemm_is_not_offered_on_arm(monkeypatch):
    if platform.machine() == "x86_64":
        assert KERNELS["packed-float16"].supports((), FLOAT16_WEIGHTS, torch.device("cpu"))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert not KERNELS["packed-float16"].supports((), FLOAT16_WEIGHTS, torch.device("cpu"))


def test_mps_gives_its_float64_work_to_the_cpu_and_its_autocast_is_turned_off():
    with FakeTensorMode():
        assert with_float64(torch.empty(2, device="mps")).is_cpu
    module, x = castplan.convert(Mlp(), noise(4, 16)).module, torch.randn(4, 16)
    torch.set_autocast_enabled("mps", True)
    try:
        assert autocast_is_on()
        assert watch(module, x).dtypes("addmm") == {torch.float16}
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mapped files")
def test_no_process_holds_a_draft_when_it_is_renamed(tmp_path, monkeypatch, new_workers):
    """Windows cannot rename a file that is open or mapped."""
    held, named = [], []

    def checked(draft, target, rename):
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        for process in (Path("/proc", each) for each in ("self", *children)):
            held.extend(line for line in (process / "maps").read_text().splitlines() if str(tmp_path) in line)
            files = (Path(os.path.realpath(each)) for each in (process / "fd").iterdir())
            # A scratch folder's lock is open on purpose, and is never renamed.
            held.extend(file for file in files if file.is_relative_to(tmp_path) and file.name != ".castplan-lock")
        named.append(Path(target))
        return rename(draft, target)

    monkeypatch.setattr("castplan.onnxlib.files._LARGEST_SINGLE_FILE", 1000)
    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, partialmethod(checked, rename=getattr(Path, name)))
    gc.disable()
    try:
        castplan.convert(Mlp(256), noise(4, 256)).save(tmp_path / "m.onnx")
    finally:
        gc.enable()
    assert {tmp_path / "m.onnx", tmp_path / "m.onnx.data"} <= set(named)
    assert held == []


@pytest.mark.parametrize(("platform", "is_private"), [("linux", True), ("win32", False)])
def test_a_draft_inherits_its_folders_access_list_on_windows(platform, is_private, tmp_path, monkeypatch):
    """Python gives a folder of mode 700 a list of its own there."""
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", platform)
        with drafting(tmp_path / "m.onnx") as draft:
            assert (stat.S_IMODE(draft.parent.stat().st_mode) == 0o700) == is_private
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_only_torchscripts_own_features_need_its_compiler(tmp_path, monkeypatch):
    for name in ("script", "trace", "load", "freeze", "CompilationUnit", "_recursive.create_script_module"):
        monkeypatch.setattr(f"torch.jit.{name}", None)
    model = Mlp()
    for target in ("generic", "native"):
        result = castplan.convert(model, noise(4, 16), target=target)
        assert error_of(castplan.apply(model, result.plan), model, torch.randn(4, 16)) < 1e-2
    for name in ("m.pt2", "m.onnx"):
        assert castplan.convert(model, noise(4, 16)).save(tmp_path / name).error < 1e-2

    monkeypatch.setattr("castplan.cli.demo._HAS_TORCHSCRIPT", False)
    castplan.cli.demo.run()
