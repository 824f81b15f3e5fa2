"""Files of results that are tuned for this CPU. The kernels are given by plans, so no clock decides anything."""

import copy
import io
import platform
import shutil
import zipfile
from collections import Counter

import pytest
import torch
from loaders import load
from machines import Machine
from models import Mlp, Wrapped, noise
from oracle import error_of, watch
from plans import PACKED, PREPACKED, Linears, Residual, with_kernel
from torch import nn

import castplan

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="packed weights need an x86 CPU"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
VIEWS = ("t", "view", "_unsafe_view", "reshape", "_reshape_alias", "transpose")
AUTOCAST_PROBE = Counter(["ones", "_prelu_kernel"])  # A file finds out on one number whether autocast is on.


def work(module, *inputs):
    """How often each kernel runs, once TorchScript has profiled and optimised the graph."""
    for _ in range(3):
        kernels = watch(module, *inputs)
    return Counter(name for name, _, _ in kernels.calls if name not in VIEWS)


@pytest.mark.parametrize(
    ("build", "kernel", "dtype", "sample", "unseen"),
    [
        (Linears, PACKED, "float32", (2, 3, 16), (5, 1, 16)),
        (Linears, PREPACKED, "float32", (2, 3, 16), (5, 1, 16)),
        (Residual, PREPACKED, "float32", (2, 3, 8, 8), (3, 3, 12, 10)),
        (Residual, PREPACKED, "bfloat16", (2, 3, 8, 8), (3, 3, 12, 10)),
    ],
)
def test_the_file_runs_the_kernels_of_the_module_and_no_others(build, kernel, dtype, sample, unseen, tmp_path):
    if dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 kernels for this CPU")
    model, x = build().eval(), torch.randn(unseen)
    result = with_kernel(model, noise(*sample), kernel, dtype)
    loaded = load(result.save(tmp_path / "m.pt").path)
    assert work(loaded, x) == work(result.module, x) + AUTOCAST_PROBE
    assert {"linear_dynamic_fp16", "_linear_pointwise"} & set(work(loaded, x))
    assert error_of(loaded, model, x) < (2e-2 if dtype == "bfloat16" else 1e-3)
    assert error_of(loaded, result.module, x) == 0
    assert loaded(x)[0].is_contiguous()
    for again in (torch.jit.load(io.BytesIO(loaded.save_to_buffer())), copy.deepcopy(loaded)):
        assert error_of(again, loaded, x) == 0
    with pytest.raises(torch.jit.Error, match=r"x: dimension . must"):
        loaded(torch.randn(*(size + 1 for size in unseen)))


def test_a_weight_is_stored_once_in_float16_whatever_the_layers_are_called(tmp_path):
    def forward(m, x):
        return m.prepared(m.shared(m.shared(x)))

    model = Wrapped(forward, shared=nn.Linear(256, 256), prepared=nn.LayerNorm(256))
    path = with_kernel(model, noise(4, 256), PACKED).save(tmp_path / "m.pt").path
    with zipfile.ZipFile(path) as archive:
        stored = sorted(each.file_size for each in archive.infolist() if "/data/" in each.filename)
    assert stored == [256 * 4] * 3 + [256 * 256 * 2]
    assert error_of(load(path), model, torch.randn(3, 256)) < 1e-3


def test_branches_and_state_are_kept_beside_packed_weights(tmp_path):
    def forward(m, x):
        m.calls.add_(1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.layer(x),)) * m.calls

    model = Wrapped(forward, layer=nn.Linear(16, 16), calls=torch.zeros(()))
    loaded = load(with_kernel(model, noise(4, 16), PACKED).save(tmp_path / "m.pt").path)
    for x in (torch.rand(3, 16), -torch.rand(3, 16)):
        assert 0 < error_of(loaded, model, x) < 1e-3


def test_a_cpu_that_lacks_the_kernel_is_told_so(tmp_path, monkeypatch):
    path = with_kernel(Mlp(), noise(4, 16), PACKED).save(tmp_path / "m.pt").path
    if "qnnpack" not in torch.backends.quantized.supported_engines:
        pytest.skip("this build of torch lacks the engine of ARM CPUs")
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    with pytest.raises(RuntimeError, match=r"tuned for the packed-float16 kernel, which needs .* an x86 CPU"):
        load(path)


def test_other_formats_and_devices_are_refused(tmp_path):
    result = with_kernel(Mlp(), noise(4, 16), PACKED)
    with pytest.raises(castplan.CastplanError, match="torchscript"):
        result.save(tmp_path / "m.pt2")
    with pytest.raises(castplan.CastplanError, match="packed for the CPU, so it cannot be saved for cuda"):
        result.save(tmp_path / "m.pt", device="cuda")
    assert not list(tmp_path.iterdir())


def test_a_low_addmm_is_not_split_and_rounded_twice(tmp_path):
    def forward(m, x):
        return torch.addmm(m.layer.bias, x, m.layer.weight)

    result = castplan.convert(Wrapped(forward, layer=nn.Linear(16, 16)), noise(4, 16))
    loaded, x = load(result.save(tmp_path / "m.pt").path), torch.randn(5, 16)
    assert work(loaded, x)["addmm"] == 1
    assert error_of(loaded, result.module, x) == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("has_state", [False, True])
def test_a_package_for_the_aoti_target_is_frozen_unless_it_has_state(has_state, tmp_path, monkeypatch):
    def forward(m, x):
        return m.convolution(x).relu() * (m.calls.add_(1) if has_state else 1)

    model = Wrapped(forward, convolution=nn.Conv2d(3, 8, 3), calls=torch.zeros(()))
    Machine(monkeypatch)
    result = castplan.convert(model, noise(2, 3, 8, 8), target="aoti")
    path = result.save(tmp_path / "m.pt2", "aoti").path
    with zipfile.ZipFile(path) as archive:
        source = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("wrapper.cpp"))
    assert (b"mkldnn__convolution_pointwise" in source) != has_state
    package = load(path, "aoti")
    for x in noise(3, 3, 9, 7):
        assert error_of(package, model, x) < 1e-5
    with pytest.raises(RuntimeError):
        package(torch.randn(3, 4, 9, 7))


@pytest.mark.skipif(platform.system() != "Linux", reason="the command is for Linux")
def test_a_missing_compiler_names_its_install_command(tmp_path, monkeypatch):
    result = castplan.convert(Mlp(), noise(4, 16))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(castplan.CastplanError, match=r"apt-get install g\+\+"):
        result.save(tmp_path / "m.pt2", "aoti")
