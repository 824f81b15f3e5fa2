"""What every file format promises."""

import io
import json
import os
import resource
import sys
import zipfile

import pytest
import torch
from capture.test_structures import Counter, Nested, nested_batch, tied_model
from failure_cases import CASES
from loaders import load, load_strictly
from models import Mlp, Wrapped, noise
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn
from torch.utils._pytree import tree_leaves

import castplan
from castplan.backends.runtimes import Session

pytestmark = [pytest.mark.lengthy, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

SUFFIXES = [".pt2", ".pt", ".onnx"]


def stock_torch_can_export(model, batch, path):
    try:
        if path.suffix == ".onnx":
            torch.onnx.export(model, batch, path, verbose=False)
        else:
            torch.jit.trace(model, batch).save(path)
        load(path)(*batch)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_failure_cases(case, tmp_path, reload_here):
    model, batches = case()
    result = castplan.convert(model, batches)
    for suffix in SUFFIXES:
        try:
            saved = result.save(tmp_path / f"m{suffix}")
        except castplan.CastplanError as error:
            refusal = str(error)
        else:
            module = load(saved.path)
            if saved.initial_state:
                module = from_the_first_state(module, saved.initial_state)
            assert max(error_of(module, model, *batch) for batch in batches) <= 1e-2
            if suffix != ".onnx":
                assert watch(module, *batches[0]).dtypes_with(model.safe.weight) == {torch.float16}
            continue
        assert "(failure_cases.py:" in refusal
        assert "Formats that can: pt2" in refusal
        assert not stock_torch_can_export(model, batches[0], tmp_path / f"stock{suffix}")


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_half_the_size_with_tied_weights_once(suffix, tmp_path):
    model = nn.Sequential(nn.Embedding(4000, 128), nn.Linear(128, 128), nn.Linear(128, 4000, bias=False))
    model[2].weight = model[0].weight
    saved = castplan.convert(model, torch.randint(4000, (2, 5))).save(tmp_path / f"m{suffix}")
    assert saved.path.stat().st_size < 0.51 * weight_bytes(model)
    assert error_of(load(saved.path), model, torch.randint(4000, (3, 9))) < 1e-2
    assert os.getcwd().encode() not in saved.path.read_bytes()


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_control_flow_is_kept(suffix, tmp_path, reload_here):
    def forward(m, x, trips):
        h = torch.cond(x.sum() > 0, m.up, m.down, (x,))
        return torch.while_loop(lambda i, _: i < trips, lambda i, h: (i + 1, m.step(h).tanh()), (trips * 0, h))[1]

    model = Wrapped(forward, up=nn.Linear(8, 8), down=nn.Linear(8, 8), step=nn.Linear(8, 8))
    samples = [(sign * torch.rand(4, 8), torch.tensor(2)) for sign in (1, -1)]
    module = load(castplan.convert(model, samples).save(tmp_path / f"m{suffix}").path)
    for sign, trips in ((1, 0), (-1, 1), (1, 5), (-1, 5)):
        assert error_of(module, model, sign * torch.rand(6, 8), torch.tensor(trips)) < 1e-2


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_samples_that_all_have_one_row_leave_the_batch_free(suffix, tmp_path):
    def forward(m, x, keep):
        return torch.where(keep[:, None].expand(-1, 4, -1), m.layer(x)[:, None] + m.offsets[None], 0).relu() * 2

    model = Wrapped(forward, layer=nn.Linear(8, 8), offsets=torch.randn(4, 8))
    module = load(
        castplan.convert(model, (torch.randn(1, 8), torch.rand(1, 8) > 0.3)).save(tmp_path / f"m{suffix}").path
    )
    for rows in (1, 5):
        assert error_of(module, model, torch.randn(rows, 8), torch.rand(rows, 8) > 0.3) < 1e-2


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
def test_an_rnn_keeps_its_length_free(rnn, suffix, tmp_path, reload_here):
    def forward(m, x):
        states = m.rnn(x)[0]
        return m.head(states.reshape(-1, 16)) / states.shape[1]

    model = Wrapped(forward, rnn=rnn(8, 8, 2, batch_first=True, bidirectional=True), head=nn.Linear(16, 4))
    module = load(castplan.convert(model, noise(2, 5, 8)).save(tmp_path / f"m{suffix}").path)
    assert error_of(module, model, torch.randn(3, 9, 8)) < 1e-2


def branching_on_size():
    def forward(m, x):
        x = x + m.positions[:, : x.shape[1]]
        return m.block(x) * (2 if x.shape[1] > 10 else 1) + (1 if x.shape[0] % 5 == 4 else 0)

    return Wrapped(
        forward, block=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), positions=torch.randn(1, 32, 8)
    )


@pytest.mark.parametrize(("suffix", "format"), [(".pt", None), (".onnx", None), (".pt2", "aoti")])
def test_a_size_outside_what_was_captured_is_refused(suffix, format, tmp_path):
    model = branching_on_size()
    module = load(castplan.convert(model, torch.randn(3, 5, 8)).save(tmp_path / f"m{suffix}", format).path, format)
    for shape in ((1, 1, 8), (1, 10, 8), (3, 1, 8), (7, 7, 8)):
        assert error_of(module, model, torch.randn(shape)) < 1e-2
    assert error_of(module, model, torch.randn(8, 6, 5).permute(2, 1, 0)) < 1e-2
    for x in (torch.randn(1, 11, 8), torch.randn(3, 11, 8), torch.randn(9, 5, 8), torch.randn(3, 5, 8).double()):
        with pytest.raises(Exception, match=r"dimension . must|This file|Unexpected input data type|run_func_"):
            module(x)


@pytest.mark.parametrize(
    ("suffix", "format"),
    [(".pt2", None), (".pt", None), (".onnx", None), (".xml", None), (".pt2", "aoti"), (".so", "tvm")],
)
def test_a_text_may_fill_the_table_of_positions(suffix, format, tmp_path, reload_here):
    def forward(m, ids):
        kinds = m.kinds[:, : ids.shape[1]].expand(ids.shape)
        return m.layer(m.table(ids) + m.table(kinds))

    model = Wrapped(forward, table=nn.Embedding(9, 8), layer=nn.Linear(8, 8), kinds=torch.randint(9, (1, 32)))
    result = castplan.convert(model, torch.randint(9, (3, 5)))
    assert result.report.size_limits == ("inputs_0: dimension 1 must be at most 32",)
    module = load(result.save(tmp_path / f"m{suffix}", format).path, format)
    assert error_of(module, model, torch.randint(9, (2, 32))) < 1e-2


def test_aoti_broadcasts_a_size_of_one_and_says_what_the_compiler_fixed(tmp_path, reload_here):
    model = Wrapped(lambda m, x, count: m.rnn(x)[0].sum(0) / count, rnn=nn.GRU(8, 8))
    saved = castplan.convert(model, (torch.randn(3, 2, 8), torch.tensor([3]))).save(tmp_path / "m.pt2", "aoti")
    assert any("dimension 0 must be 3: the compiler fixed" in note for note in saved.notes)
    module = load(saved.path, "aoti")
    assert error_of(module, model, torch.randn(3, 5, 8), torch.tensor([7])) < 1e-2
    with pytest.raises(RuntimeError):
        module(torch.randn(4, 5, 8), torch.tensor([7]))


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_nested_arguments_and_results(suffix, tmp_path, reload_here):
    model, batch = Nested(), nested_batch(6)
    module = load(castplan.convert(model, nested_batch(3)).save(tmp_path / f"m{suffix}").path)
    outputs = module(**batch) if suffix == ".pt" else module(*batch.values())
    expected, actual = (
        [torch.as_tensor(x) for x in tree_leaves(each) if x is not None] for each in (model(**batch), outputs)
    )
    assert relative_error(expected, actual) < 1e-2


def test_torchscript_keeps_state_and_follows_its_weights_to_another_device(tmp_path):
    model = Counter()
    module = load(castplan.convert(model, noise(4, 8)).save(tmp_path / "m.pt").path)
    assert max(error_of(module, model, x) for x in noise(4, 8)) < 1e-2

    model = Wrapped(lambda m, x: m.layer(x) + torch.arange(x.shape[0])[:, None], layer=nn.Linear(8, 8))
    saved = castplan.convert(model, noise(4, 8)).save(tmp_path / "m.pt", device="cuda:7")
    assert 'map_location="cuda:7"' in saved.notes[0]
    assert torch.jit.load(saved.path, map_location="meta")(torch.randn(4, 8, device="meta")).is_meta


def test_a_pt2_for_a_device_that_is_not_here(tmp_path):
    model = Wrapped(lambda m, x: m.layer(x) + torch.arange(x.shape[0])[:, None], layer=nn.Linear(8, 8))
    result = castplan.convert(model, noise(4, 8))
    saved = result.save(tmp_path / "m.pt2", device="cuda:7")
    assert "verified on cpu" in saved.notes[-1]
    with zipfile.ZipFile(saved.path) as archive:
        text = "".join(json.dumps(json.loads(archive.read(name))) for name in archive.namelist() if ".json" in name)
    assert '{"type": "cuda", "index": 7}' in text
    assert '"cpu"' not in text
    with zipfile.ZipFile(saved.path) as archive:
        (examples,) = (archive.read(name) for name in archive.namelist() if "sample_inputs" in name)
    places = []
    torch.load(io.BytesIO(examples), lambda storage, place: places.append(place) or storage, weights_only=False)
    assert places == ["cuda:7"]

    module = load(result.save(tmp_path / "m.pt2", device="meta").path)  # the one other device that every machine has
    assert module(torch.randn(4, 8, device="meta")).is_meta
    with pytest.raises(castplan.CastplanError, match="compiles for a device that is present"):
        result.save(tmp_path / "m.pt2", "aoti", device="cuda:7")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_or_ctrl_c_leaves_the_old_file_whole(suffix, tmp_path, monkeypatch):
    path = tmp_path / f"m{suffix}"
    path.write_text("old")
    result = castplan.convert(Mlp(256), noise(4, 256))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(castplan.CastplanError, match="free space"):
            result.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Session, "run", interrupt)  # while the draft is being verified
    with pytest.raises(KeyboardInterrupt):
        result.save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [(path.name, "old")]


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(castplan.CastplanError, match=r'needs onnxscript.*pip install "\.\[onnx\]"'):
        castplan.convert(tied_model(), torch.arange(6)).save(tmp_path / "m.onnx")


def test_onnx_names_types_and_pins(tmp_path):
    import onnx

    saved = castplan.convert(Mlp(), {"x": torch.randn(4, 16)}, keep_fp32="head").save(tmp_path / "m.onnx")
    model = onnx.load(saved.path)
    onnx.checker.check_model(model, full_check=True)
    assert {each.domain for each in model.opset_import} == {""}
    assert ([each.name for each in model.graph.input], [each.name for each in model.graph.output]) == (
        ["x"],
        ["output"],
    )
    types = {each.name: each.data_type for each in model.graph.initializer}
    assert (types["body.0.weight"], types["head.weight"]) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    assert saved.errors.keys() == {"in ONNX Runtime", "with strict rounding"}


def test_onnx_keeps_the_meaning_of_fused_ops(tmp_path):
    def forward(m, x):
        h = 150 * m.layer(x)  # the attention scores and the norm's squares would overflow as separate float16 ops
        mixed = nn.functional.scaled_dot_product_attention(h, h, h, scale=1.0)
        return m.last(nn.functional.silu(m.norm(mixed[0]), inplace=True))

    model = Wrapped(forward, layer=nn.Linear(64, 64), norm=nn.GroupNorm(2, 6), last=nn.Linear(64, 4))
    result = castplan.convert(model, noise(1, 2, 6, 64), tolerance=None)
    assert all(op.lowered for op in result.plan.ops)
    saved = result.save(tmp_path / "m.onnx")
    assert error_of(load_strictly(saved.path), model, torch.randn(1, 2, 6, 64)) < 1e-2
    assert "1 of 1 low attention ops compute in FP32" in " ".join(saved.notes)


def test_onnx_in_bfloat16_says_what_can_load_it(tmp_path):
    saved = castplan.convert(Mlp(), noise(4, 16), dtype="bfloat16").save(tmp_path / "m.onnx")
    assert 1e-4 < saved.errors["with strict rounding"] == saved.error < 1e-2
    assert "CPU provider cannot load bfloat16" in saved.notes[0]


def from_the_first_state(module, state):
    return lambda *batch: module(*batch, **state)[: -len(state)]


def test_onnx_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("castplan.onnxlib.files._LARGEST_SINGLE_FILE", 1000)
    model = Mlp(256)
    saved = castplan.convert(model, noise(4, 256)).save(tmp_path / "m.onnx")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert saved.path.stat().st_size < 20_000
    assert error_of(load(saved.path), model, torch.randn(4, 256)) < 1e-2
