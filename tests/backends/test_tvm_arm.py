"""Libraries for ARM servers, run under qemu and judged by the instructions that they execute."""

import os
import platform
import shutil

import pytest
import torch
import tvm
from backends.test_tvm import awkward_products
from models import Mlp, Wrapped, noise
from oracle import relative_error
from torch import nn
from tvm import relax

import castplan
from benchmarks.tvm_profile import MULTIPLY_ADD, executed, profile, run_library
from castplan.base.tools import arm_tools
from castplan.worker.process import RunError

MISSING = [tool.name for tool in arm_tools() if tool.path is None]
pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="these test cross-compiling"),
    # In CI a missing tool is a failure, so that ARM cannot drop out unnoticed.
    pytest.mark.skipif(bool(MISSING) and not os.environ.get("CI"), reason=f"run `make arm-tools` for {MISSING}"),
]
FMLA_HALF, FMLA_SINGLE, FMLAL = r"fmla v\d+\.8h", r"fmla v\d+\.4s", r"fmlal2? "


def build(model, inputs, path, cpu="neoverse-n1", **options):
    return castplan.convert(model, inputs, **options).save(path, format="tvm", cpu=cpu)


def linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def keep_only(monkeypatch, folder, *programs):
    folder.mkdir()
    for program in programs:
        (folder / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.parametrize(
    ("cpu", "dtype", "error"),
    [("graviton2", "float16", 3e-3), pytest.param("axion", "bfloat16", 1e-2, marks=pytest.mark.slow)],
)
def test_products_of_awkward_sizes(cpu, dtype, error, tmp_path):
    model, inputs = awkward_products()
    saved = build(model, inputs, tmp_path / "m.so", cpu, dtype=dtype)
    assert list(saved.errors) == [f"under qemu as {cpu}"]
    unseen = [torch.randn(3, 3, 18, 15), torch.randn(2, 134, 12), torch.randn(3, 11, 131)]
    assert relative_error(model(*unseen), run_library(saved.path, unseen)) < error


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(64, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 128, 3, groups=128)
    return nn.Sequential(*layers, nn.Flatten(2), nn.Linear(144, 64)).eval(), torch.randn(1, 64, 14, 14)


def test_fmla_does_the_work_in_fewer_instructions_than_fp32(network, tmp_path):
    model, x = network
    (y,), low = profile(build(model, x, tmp_path / "low.so").path, [x], "neoverse-n1")
    _, full = profile(build(model, x, tmp_path / "full.so", keep_fp32="*").path, [x], "neoverse-n1")
    assert relative_error(model(x), y) < 3e-3
    assert executed(low, FMLA_HALF) == executed(low, MULTIPLY_ADD) > 0
    assert executed(full, FMLA_SINGLE) == executed(full, MULTIPLY_ADD)
    assert executed(low) < 0.65 * executed(full)


def test_bfmmla_does_the_work_and_an_older_cpu_gets_an_error(network, tmp_path):
    model, x = network
    path = build(model, x, tmp_path / "m.so", "graviton3", dtype="bfloat16").path
    (y,), blocks = profile(path, [x], "max")
    assert relative_error(model(x), y) < 1e-2
    assert executed(blocks, "bfmmla ") >= 14 * 14 * 128 * 64 * 9 / 16
    with pytest.raises(RunError, match="is for neoverse-v1, and needs fp16fml"):
        run_library(path, [x], qemu_model="neoverse-n1")


def test_one_row_takes_bfdot_and_a_tied_table_is_read_from_its_words(tmp_path):
    model = Wrapped(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(101, 35), head=nn.Linear(35, 101))
    model.head.weight, ids = model.table.weight, torch.tensor([[100]])
    result = castplan.convert(model, ids, dtype="bfloat16")
    for fixed_sizes, instruction in ((True, "bfdot "), (False, "bfmmla ")):
        path = result.save(tmp_path / "m.so", format="tvm", cpu="cobalt-100", fixed_sizes=fixed_sizes).path
        (y,), blocks = profile(path, [ids], "max")
        assert relative_error(model(ids), y) < 1e-2
        assert executed(blocks, instruction) > 0


@pytest.mark.parametrize(("cpu", "dtype", "scores"), [("grace", "float16", FMLAL), ("grace", "bfloat16", "bfmmla ")])
def test_attention_of_any_length_uses_the_low_loops(cpu, dtype, scores, tmp_path):
    model = Wrapped(lambda m, x: nn.functional.scaled_dot_product_attention(m.query(x), x, x), query=nn.Linear(16, 16))
    path = build(model, torch.randn(1, 2, 9, 16), tmp_path / "m.so", cpu, dtype=dtype).path
    x = torch.randn(2, 2, 37, 16)
    (y,), blocks = profile(path, [x], "max")
    assert relative_error(model(x), y) < 1e-2
    assert executed(blocks, scores) >= 4 * 37 * 37 * 16 / 16


def test_the_target_mixes_the_dtypes_within_the_tolerance(tmp_path):
    def forward(m, x):
        return m.fragile(x + 8) - 8 * m.row_sums, m.safe(x)

    fragile = nn.Linear(64, 64)
    model = Wrapped(forward, fragile=fragile, safe=nn.Linear(64, 64))
    model.register_buffer("row_sums", fragile.weight.detach().sum(1))
    result = castplan.convert(model, noise(8, 64), target="tvm", cpu="graviton3")
    linears = {op.key.module: op.dtype for op in result.plan.ops if op.key.name == "aten::linear"}
    assert linears == {"fragile": "float16", "safe": "bfloat16"}
    assert result.report.verified_on == "emulated"

    result.plan.save(tmp_path / "plan.json")
    again, x = castplan.convert(model, noise(8, 64), plan=tmp_path / "plan.json"), torch.randn(5, 64)
    outputs, blocks = profile(again.save(tmp_path / "m.so", format="tvm").path, [x], "max")
    assert relative_error(model(x), outputs) < 1e-2
    assert executed(blocks, "bfmmla ") > 0


def test_bad_choices_of_cpu():
    for message, options in {
        'Did you mean "graviton3"': {"target": "tvm", "cpu": "graviton-3"},
        'cpu is for target="onnxruntime" or "tvm"': {"cpu": "graviton3"},
        "no bfloat16 arithmetic on cortex-a76": {"target": "tvm", "cpu": "cortex-a76", "dtype": "bfloat16"},
    }.items():
        with pytest.raises(castplan.CastplanError, match=message):
            castplan.convert(Mlp(), torch.randn(4, 16), **options)


@pytest.mark.parametrize("cpu", ["neoverse-n1", pytest.param("neoverse-v1", marks=pytest.mark.slow)])
def test_a_long_dot_product_and_a_large_pool_hold_the_tolerance(cpu, tmp_path):
    def forward(m, x, image):
        return m.dot(x), nn.functional.adaptive_avg_pool2d(m.conv(image).abs(), 1)

    # Positive terms: a float16 sum would stop growing long before the end.
    model = Wrapped(forward, dot=linear(torch.rand(16, 4096)), conv=nn.Conv2d(3, 8, 1))
    inputs = torch.rand(2, 4096), torch.rand(1, 3, 224, 224)
    outputs, blocks = profile(build(model, inputs, tmp_path / "m.so", cpu).path, inputs, "max")
    assert relative_error(model(*inputs), outputs) < 1e-3
    assert executed(blocks, f"{FMLA_HALF}|{FMLAL}") >= 2 * 16 * 4096 / 8


@pytest.mark.parametrize(("gain", "why"), [(40.0, "could overflow"), (0.5, "would miss the tolerance")])
def test_a_fragile_op_sums_in_fp32_and_the_others_do_not(gain, why, tmp_path):
    # Within a block, 64 large terms pile up and 64 more take them away again. All are exact in float16.
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(64)
    fragile = linear(signs * gain * torch.randint(1, 3, (16, 1)))
    model = Wrapped(lambda m, x, z: (m.fragile(x), m.safe(z)), fragile=fragile, safe=nn.Linear(64, 32))
    inputs = 100 + torch.randint(-4, 5, (4, 128)) / 16, torch.randn(4, 64)
    saved = castplan.convert(model, inputs).save(tmp_path / "m.so", format="tvm", cpu="cortex-a76", fixed_sizes=True)
    outputs, blocks = profile(saved.path, inputs, "neoverse-n1")
    assert relative_error(model(*inputs), outputs) < 3e-3
    assert executed(blocks, FMLA_SINGLE) == 4 * 128 * 16 / 4
    assert executed(blocks, FMLA_HALF) == 4 * 64 * 32 / 8
    assert any(f"{why}: aten::linear at models.py:" in note for note in saved.notes)


def test_the_runner_takes_any_library_and_any_dtypes(tmp_path):
    inputs = [torch.tensor([[1.5, -2.0]]).half(), torch.tensor(7), torch.tensor([True, False])]
    types = [relax.TensorType(x.shape, str(x.numpy().dtype)) for x in inputs]
    a, b, c = arguments = [relax.Var(name, each) for name, each in zip("abc", types, strict=True)]
    builder = relax.BlockBuilder()
    with builder.function("main", arguments):
        builder.emit_func_output(relax.Tuple([a + a, relax.Tuple([b * b, relax.op.logical_not(c)])]))
    target = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    tvm.compile(builder.get(), target).export_library(str(tmp_path / "m.bin"), cc="aarch64-linux-gnu-g++")

    outputs = run_library(tmp_path / "m.bin", inputs)
    assert [y.tolist() for y in outputs] == [[[3.0, -4.0]], 49, [False, True]]
    assert [y.dtype for y in outputs] == [x.dtype for x in inputs]
    with pytest.raises(RunError, match=r"qemu-aarch64: .*3 arguments"):
        run_library(tmp_path / "m.bin", inputs[:1])


def test_without_an_emulator_the_file_is_written_and_said_not_to_have_run(tmp_path, monkeypatch):
    model, x = Mlp(), torch.randn(4, 16)
    with monkeypatch.context() as patch:
        keep_only(patch, tmp_path / "bin", "aarch64-linux-gnu-g++")
        saved = build(model, x, tmp_path / "m.so")
        with pytest.raises(castplan.CastplanError, match="apt-get install qemu-user"):
            run_library(saved.path, [x])
    assert saved.error is None
    assert any("NOT RUN" in note and "apt-get install qemu-user" in note for note in saved.notes)
    assert relative_error(model(x), run_library(saved.path, [x])) < 3e-3


def test_a_missing_runtime_names_the_command_that_fetches_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    saved = build(Mlp(), torch.randn(4, 16), tmp_path / "m.so")
    assert any("NOT RUN" in note and "castplan fetch-tvm-runtime" in note for note in saved.notes)


def test_a_missing_cross_compiler_names_the_install_command(tmp_path, monkeypatch):
    keep_only(monkeypatch, tmp_path / "bin")
    with pytest.raises(castplan.CastplanError, match=r"apt-get install g\+\+-aarch64-linux-gnu"):
        build(Mlp(), torch.randn(4, 16), tmp_path / "m.so")
    assert not (tmp_path / "m.so").exists()


def test_a_buffer_that_the_model_writes_is_passed_and_returned(tmp_path):
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 32)
            self.register_buffer("average", torch.ones(1, 32))

        def forward(self, x):
            return 2 * self.average.mul_(0.9).add_(self.layer(x))

    model = Averaging().eval()
    saved = build(model, castplan.Stream(list(torch.randn(3, 1, 16))), tmp_path / "m.so")
    state = saved.initial_state["average"]
    for x in torch.randn(3, 1, 16):
        y, state = run_library(saved.path, [x, state])
        assert relative_error(model(x).detach(), y) < 3e-3
