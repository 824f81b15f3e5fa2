"""The tvm format on this machine: the library, the Relax module, and bad input."""

import subprocess
import sys

import failure_cases
import numpy
import pytest
import torch
import tvm
import tvm_models
from models import Mlp, Wrapped, noise
from oracle import relative_error, weight_bytes
from torch import nn
from torch.nn import functional as F
from tvm import relax
from tvm_profile import run_library

import castplan
from castplan.runtimes.worker import RunError

LOAD_WITH_STOCK_TVM = """
import sys
sys.modules["castplan"] = sys.modules["torch"] = None
import numpy, tvm
from tvm import relax
machine = relax.VirtualMachine(tvm.runtime.load_module("m.so"), tvm.cpu())
numpy.save("y.npy", machine["main"](tvm.runtime.tensor(numpy.load("x.npy"))).numpy())
"""


def call(library, *inputs):
    """With stock TVM, from a path or an executable."""
    loaded = library if isinstance(library, tvm.runtime.Executable) else tvm.runtime.load_module(str(library))
    result = relax.VirtualMachine(loaded, tvm.cpu())["main"](*(tvm.runtime.tensor(x.numpy()) for x in inputs))
    return [torch.from_numpy(each.numpy()) for each in ([result] if hasattr(result, "numpy") else result)]


def awkward_products():
    """Sizes that fit no tile and no block, in every kind of product. Each output is judged alone."""

    def forward(m, image, signal, rows):
        stem = m.stem(image).relu()
        return (
            m.depthwise(stem),
            m.multiplier(stem),
            m.grouped(stem),
            F.max_pool2d(m.pointwise(stem), 2),
            m.volume(image[:, None]),
            m.upward(stem),
            m.line(signal),
            F.conv2d(image, image[..., :3, :3]),
            F.gelu(m.dense(rows)),
            rows[:, None] @ rows.mT,
            rows @ rows[0, 0],
            torch.baddbmm(rows[..., :11], rows, rows.mT, alpha=0.25, beta=2),
        )

    model = Wrapped(
        forward,
        stem=nn.Conv2d(3, 24, (3, 5), stride=(2, 1), padding=(1, 2)),
        depthwise=nn.Conv2d(24, 24, 3, padding=2, dilation=2, groups=24),
        multiplier=nn.Conv2d(24, 48, 3, groups=24),
        grouped=nn.Conv2d(24, 18, 3, groups=3, bias=False),
        pointwise=nn.Conv2d(24, 37, 1),
        volume=nn.Conv3d(1, 8, (2, 3, 3), padding=(0, 1, 1)),
        upward=nn.ConvTranspose2d(24, 4, 3, stride=2, padding=1, output_padding=1),
        line=nn.Conv1d(134, 16, 3, stride=2, groups=2),
        dense=nn.Linear(131, 45),
    )
    return model, (torch.randn(2, 3, 13, 11), torch.randn(1, 134, 19), torch.randn(2, 11, 131))


@pytest.fixture(scope="module")
def small():
    return castplan.convert(Mlp(), torch.randn(4, 16))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    model = Mlp(768)
    result = castplan.convert(model, [*noise(4, 768), torch.randn(9, 768)])
    return model, result.save(tmp_path_factory.mktemp("wide") / "m.so", format="tvm")


def test_stock_tvm_runs_the_file_at_half_the_size(wide):
    model, saved = wide
    folder, x = saved.path.parent, torch.randn(4, 768)
    assert [path.name for path in folder.iterdir()] == ["m.so"]
    assert saved.path.stat().st_size < 0.53 * weight_bytes(model)
    assert 0 < saved.error < 2e-3

    numpy.save(folder / "x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", LOAD_WITH_STOCK_TVM], cwd=folder, check=True)
    assert 1e-5 < relative_error(model(x), torch.from_numpy(numpy.load(folder / "y.npy"))) < 2e-3


def test_fixed_sizes_are_stated_and_enforced(wide):
    _, saved = wide
    assert any("fixed" in note and "main(x: float32[4, 768]) -> float32[4, 4]" in note for note in saved.notes)
    with pytest.raises(RunError, match=r"param=x.*shape"):
        run_library(saved.path, [torch.randn(9, 768)])


def test_products_of_awkward_sizes(tmp_path):
    model, inputs = awkward_products()
    path = castplan.convert(model, inputs).save(tmp_path / "m.so", format="tvm").path
    unseen = [torch.randn_like(x) for x in inputs]
    assert relative_error(model(*unseen), call(path, *unseen)) < 1e-3


def test_ops_that_stock_converters_get_wrong(tmp_path):
    def forward(m, x, image, places, keep):
        h = m.dense(x)
        heads = h.reshape(1, 2, 3, 4)
        return {
            "alpha": torch.add(h, x, alpha=3),
            "cube": h**3,
            "from the end": h[places],
            "integers": (places * 0.5, places // 2, (places > -0.5).sum()),
            "offset": F.layer_norm(x + 3000, (8,)),
            "blind row": F.scaled_dot_product_attention(heads, heads, heads, keep),
            "causal": F.scaled_dot_product_attention(
                heads, heads[:, :1], heads[:, :1], is_causal=True, enable_gqa=True
            ),
            "norm": m.after(m.norm(m.before(image).relu())),
            "sorted": x.topk(2).values.cumsum(1),
            "not a tensor": None,
        }

    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    model = Wrapped(forward, dense=nn.Linear(8, 8), before=nn.Conv2d(3, 8, 3), norm=norm, after=nn.Conv2d(8, 4, 1))
    inputs = torch.randn(3, 8), torch.randn(1, 3, 6, 6), torch.tensor([-1, 0, 1]), torch.ones(3, 3).tril(-1).bool()
    saved = castplan.convert(model, inputs).save(tmp_path / "m.so", format="tvm")
    expected = model(*inputs)
    del expected["not a tensor"]
    assert relative_error(expected, call(saved.path, *inputs)) < 2e-3
    assert any("not tensors are left out" in note for note in saved.notes)


def test_a_tied_table_is_stored_once_and_a_bad_index_gives_nan(tmp_path):
    model = Wrapped(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(4001, 256), head=nn.Linear(256, 4001))
    model.head.weight = model.table.weight
    ids = torch.tensor([[0, 17, 4000]])
    path = castplan.convert(model, ids).save(tmp_path / "m.so", format="tvm").path
    assert path.stat().st_size < 0.55 * weight_bytes(model)
    assert relative_error(model(ids), call(path, ids)) < 1e-3

    (logits,) = call(path, torch.tensor([[-1, 17, 10**9]]))
    assert logits.isnan().all(-1).tolist() == [[True, False, True]]


def test_the_relax_module_goes_through_tvms_own_pipeline():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 22 * 22, 4)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 24, 24)
    module = castplan.convert(model, x).to_relax()

    calls = [
        binding.value for binding in module["main"].body.blocks[0].bindings if isinstance(binding.value, relax.Call)
    ]
    products = [each for each in calls if each.op.name in ("relax.nn.conv2d", "relax.matmul")]
    dtypes = [[str(value.ty.dtype) for value in (*each.args, each)] for each in products]
    assert dtypes == [["float16", "float16", "float32"]] * 2
    assert relative_error(model(x), call(tvm.compile(module, "llvm"), x)) < 2e-3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_file_reaches_tvm(tmp_path):
    model, x = Mlp().eval(), torch.randn(4, 16)
    torch.jit.script(model).save(tmp_path / "m.pt")
    path = castplan.convert(tmp_path / "m.pt", x).save(tmp_path / "m.so", format="tvm").path
    assert 1e-5 < relative_error(model(x), call(path, x)) < 2e-3


@pytest.mark.hub
@pytest.mark.parametrize("name", ["resnet-18", "distilbert-sst2"])
def test_pretrained_models(name, tmp_path):
    model, samples, _ = tvm_models.MODELS[name]()
    result = castplan.convert(model, samples[0])
    path = result.save(tmp_path / "m.so", format="tvm").path
    (logits,), expected = call(path, *samples[0].values()), model(**samples[0]).logits
    assert relative_error(expected, logits) < 1e-2
    assert logits.argmax() == expected.argmax()
    assert path.stat().st_size < 0.6 * weight_bytes(model)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (failure_cases.fft_has_no_half_kernel, r"cannot import aten::\w*fft\w* at failure_cases.py:\d+"),
        (failure_cases.custom_op_takes_fp32_only, r"cannot import failure_cases::blend at failure_cases.py:\d+"),
        (failure_cases.overflow_in_rarely_taken_branch, r"cond at failure_cases.py:\d+.*control flow"),
        (failure_cases.cache_buffer_written_through_view, "changes cache in place"),
        (lambda: (Wrapped(lambda m, x: x[x > 0]), torch.randn(4)), r"models.py:\d+.*depends on the data"),
        (lambda: (Wrapped(lambda m, x: x + torch.rand_like(x)), torch.randn(4)), r"models.py:\d+.*random"),
    ],
    ids=["no converter", "custom operator", "control flow", "state", "size from data", "random"],
)
def test_what_cannot_be_imported_is_named(case, message, tmp_path):
    result = castplan.convert(*case())
    with pytest.raises(castplan.CastplanError, match=message):
        result.save(tmp_path / "m.so", format="tvm")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "neoverse_n1"}, 'Unknown CPU.*Did you mean "neoverse-n1".*host, neoverse-n1.*neoverse-v1'),
        ({"cpu": 3}, "Unknown CPU 3"),
        ({"cpu": "cortex-a72"}, "cortex-a72 has no float16 arithmetic.*neoverse-n1"),
        ({"device": "cuda"}, "for a CPU, not for cuda"),
    ],
)
def test_bad_options(small, options, message, tmp_path):
    with pytest.raises(castplan.CastplanError, match=message):
        small.save(tmp_path / "m.so", format="tvm", **options)
    assert not any(tmp_path.iterdir())


def test_bfloat16_is_refused(tmp_path):
    with pytest.raises(castplan.CastplanError, match='dtype="float16"'):
        castplan.convert(Mlp(), torch.randn(4, 16), dtype="bfloat16").save(tmp_path / "m.so", format="tvm")


def test_a_missing_extra_names_the_install_command(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(castplan.CastplanError, match=r'pip install "\.\[tvm\]"'):
        small.save(tmp_path / "m.so", format="tvm")


def test_the_tools_are_listed_without_importing_tvm():
    script = "import sys; sys.modules['tvm'] = None; from castplan.exporters.tvm import arm_tools; print(arm_tools())"
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "apt-get install qemu-user" in listed


def test_running_what_is_not_a_library(tmp_path):
    with pytest.raises(castplan.CastplanError, match="Cannot read"):
        run_library(tmp_path / "m.so", [])
    (tmp_path / "m.so").write_text("weights")
    with pytest.raises(castplan.CastplanError, match="not a shared library"):
        run_library(tmp_path / "m.so", [])
