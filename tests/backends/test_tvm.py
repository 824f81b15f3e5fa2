"""The tvm format on this machine: the library, the Relax module, and bad input."""

import platform
import re
import subprocess
import sys

import failure_cases
import numpy
import pytest
import torch
import transformers
import tvm
from models import Mlp, Wrapped, noise
from oracle import relative_error, weight_bytes
from torch import nn
from torch.nn import functional as F
from tvm import relax

import castplan
from benchmarks import models as pretrained
from benchmarks.tvm_profile import run_library
from castplan.backends.tvm import cpus
from castplan.worker.process import RunError

pytestmark = pytest.mark.lengthy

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


def test_sizes_are_free_unless_they_are_to_be_fixed(wide, small, tmp_path):
    model, saved = wide
    for x in (torch.randn(1, 768), torch.randn(37, 768)):
        assert relative_error(model(x), call(saved.path, x)) < 2e-3
    with pytest.raises(RunError, match=r"param=x.*shape"):
        run_library(saved.path, [torch.randn(4, 767)])

    fixed = small.save(tmp_path / "m.so", format="tvm", fixed_sizes=True)
    assert any("fixed" in note and "main(x: float32[4, 16]) -> float32[4, 4]" in note for note in fixed.notes)
    with pytest.raises(RunError, match=r"param=x.*shape"):
        run_library(fixed.path, [torch.randn(9, 16)])


def test_a_language_model_takes_any_length_up_to_its_limit(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=40, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()

    def batch(*shape):
        return {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}

    path = castplan.convert(model, batch(2, 9)).save(tmp_path / "m.so", format="tvm").path
    for each in (batch(1, 1), batch(1, 7), batch(4, 40)):
        assert relative_error(model(**each).logits, call(path, *each.values())) < 3e-3
    with pytest.raises((IndexError, ValueError), match="40"):
        call(path, *batch(1, 41).values())


def test_a_branch_on_a_size_is_guarded_and_what_cannot_be_free_says_why(tmp_path):
    model = Wrapped(lambda m, x: m.dense(x) if x.shape[0] < 10 else -m.dense(x), dense=nn.Linear(8, 8))
    path = castplan.convert(model, torch.randn(4, 8)).save(tmp_path / "a.so", format="tvm").path
    with pytest.raises(ValueError, match="dimension 0"):
        call(path, torch.randn(10, 8))

    model = Wrapped(lambda m, x: m.dense(x)[: torch.sym_int(x.shape[0] * 0.8)], dense=nn.Linear(8, 8))
    saved = castplan.convert(model, torch.randn(4, 8)).save(tmp_path / "b.so", format="tvm")
    assert any("could not stay free" in note for note in saved.notes)


def test_nan_stays_nan(tmp_path):
    def forward(m, x):
        h = m.conv(x)
        return h.relu(), F.max_pool2d(h, 2), h.clamp(-1, 1), h.amax(-1), torch.maximum(h, -h.flip(-1)), F.relu6(h)

    model, x = Wrapped(forward, conv=nn.Conv2d(3, 16, 1)), torch.randn(2, 3, 4, 4)
    path = castplan.convert(model, x).save(tmp_path / "m.so", format="tvm").path
    x[0, 0, 0, 0] = x[1, 1, 3, 3] = torch.nan
    assert [y.isnan().tolist() for y in call(path, x)] == [y.isnan().tolist() for y in model(x)]


def test_the_target_times_its_candidates_here(tmp_path):
    model, samples = Mlp(256), noise(4, 256)
    result = castplan.convert(model, samples, target="tvm")
    assert (result.report.runtime, "float16 weights" in result.report.speedups) == ("TVM", True)
    has_bfloat16 = bool(cpus.cpu_named("host").features & {"avx512bf16", "bf16"})
    assert ("bfloat16 kernels" in result.report.speedups) == has_bfloat16
    assert relative_error(model(samples[0]), call(result.save(tmp_path / "m.so", format="tvm").path, samples[0])) < 1e-2
    with pytest.raises(castplan.CastplanError, match='tuned for cpu="host"'):
        result.save(tmp_path / "m.so", format="tvm", cpu="graviton3")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")
def test_a_library_for_avx512_bf16_uses_it_and_refuses_a_cpu_without(tmp_path, monkeypatch):
    has_it = "avx512bf16" in cpus.cpu_named("host").features
    monkeypatch.setattr(cpus.codegen, "llvm_get_system_cpu", lambda: "cooperlake")
    monkeypatch.setattr("castplan.api.saving._verify", lambda *_: ({}, None))
    model, x = Mlp(64), torch.randn(5, 64)
    path = castplan.convert(model, x, dtype="bfloat16").save(tmp_path / "m.so", format="tvm").path
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    stored_at_once = re.findall(r"vdpbf16ps.*\n.*vmov.ps +%zmm\d+,.*\(", code)
    assert len(stored_at_once) < code.count("vdpbf16ps") / 10  # A tile's sums stay in registers.
    if has_it:
        assert relative_error(model(x), run_library(path, [x])) < 1e-2
    else:
        with pytest.raises(RunError, match="is for cooperlake, and needs avx512"):
            run_library(path, [x])


@pytest.mark.slow
def test_products_of_awkward_sizes(tmp_path):
    model, inputs = awkward_products()
    path = castplan.convert(model, inputs).save(tmp_path / "m.so", format="tvm").path
    unseen = [torch.randn(3, 3, 18, 15), torch.randn(2, 134, 12), torch.randn(3, 11, 131)]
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


def test_a_tied_table_is_stored_once_and_a_bad_index_is_an_error(tmp_path):
    model = Wrapped(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(4001, 256), head=nn.Linear(256, 4001))
    model.head.weight = model.table.weight
    ids = torch.tensor([[0, 17, 4000]])
    path = castplan.convert(model, ids).save(tmp_path / "m.so", format="tvm").path
    assert path.stat().st_size < 0.55 * weight_bytes(model)
    assert relative_error(model(ids), call(path, ids)) < 1e-3

    for index in (-1, 4001, 10**12):
        with pytest.raises(IndexError, match=f"index {index} is out of range for a size of 4001"):
            call(path, torch.tensor([[17, index]]))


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
@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet-50", "distilbert-sst2"])
def test_pretrained_models(name, tmp_path):
    model = pretrained.load(name)
    samples = pretrained.few_inputs(model).samples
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
        (lambda: (Wrapped(lambda m, x: x.mul_(2) + 1), torch.randn(4)), r"changes \w+ in place"),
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


def test_bfloat16_is_refused_only_as_an_input_or_output(tmp_path):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 4, 1)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 9, 9)
    path = castplan.convert(model, x, dtype="bfloat16").save(tmp_path / "m.so", format="tvm").path
    assert 1e-4 < relative_error(model(x), call(path, x)) < 1e-2
    with pytest.raises(castplan.CastplanError, match='io="keep"'):
        castplan.convert(model, x, dtype="bfloat16", io="low").save(tmp_path / "m.so", format="tvm")


def test_a_missing_extra_names_the_install_command(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(castplan.CastplanError, match=r'pip install "\.\[tvm\]"'):
        small.save(tmp_path / "m.so", format="tvm")


def test_the_tools_are_listed_without_importing_tvm():
    script = "import sys; sys.modules['tvm'] = None; from castplan.base.tools import arm_tools; print(arm_tools())"
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "apt-get install qemu-user" in listed


def test_running_what_is_not_a_library(tmp_path):
    with pytest.raises(castplan.CastplanError, match="Cannot read"):
        run_library(tmp_path / "m.so", [])
    (tmp_path / "m.so").write_text("weights")
    with pytest.raises(castplan.CastplanError, match="not a shared library"):
        run_library(tmp_path / "m.so", [])
