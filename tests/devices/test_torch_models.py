"""Every kind of op, format and target on the GPU, or on the CPU if there is none. `make gpu` runs these."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from commands import run_command
from failure_cases import CASES
from models import Mlp, Wrapped, noise
from on_device import DEVICE, MARKS, load, need, need_format, need_onnx_on_the_device, needs_gpu
from oracle import Kernels, error_of, relative_error, watch
from torch import nn

import castplan
from castplan.process.tf32 import true_fp32
from castplan.process.timing import seconds_for

pytestmark = MARKS

TORCH_FORMATS = [("pt2", "m.pt2"), ("torchscript", "m.pt"), ("aoti", "m.pt2")]


def network():
    """A lookup, a convolution, attention, an RNN and a tied head."""

    def forward(m, tokens):
        h = m.table(tokens) + m.positions(torch.arange(tokens.shape[1], device=tokens.device))
        h = m.norm(m.convolution(h.mT)).relu().mT
        heads = m.query(h).unflatten(-1, (2, 16)).transpose(1, 2)
        h = h + nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return m.head(m.recurrent(h)[0])

    torch.manual_seed(0)
    model = Wrapped(
        forward,
        table=nn.Embedding(50, 32),
        positions=nn.Embedding(12, 32),
        convolution=nn.Conv1d(32, 32, 3, padding=1),
        norm=nn.BatchNorm1d(32),
        query=nn.Linear(32, 32),
        recurrent=nn.LSTM(32, 32, batch_first=True),
        head=nn.Linear(32, 50),
    )
    model.head.weight = model.table.weight
    return model.eval().to(DEVICE)


def tokens(rows=3):
    return torch.randint(50, (rows, 6), device=DEVICE)


@pytest.fixture(scope="module")
def generic():
    model = network()
    return model, castplan.convert(model, [tokens() for _ in range(3)])


def test_the_module_and_the_served_model(generic):
    (model, result), x = generic, tokens(5)
    for module in (result.module, castplan.apply(model, result.plan)):
        kernels = watch(module, x)
        assert kernels.dtypes("convolution") == {torch.float16}
        assert relative_error(model(x), kernels.outputs) < 1e-2
    moved = copy.deepcopy(result.module).cpu()
    assert relative_error(model(x), moved(x.cpu())) < 1e-2
    assert relative_error(model(x), moved.to(DEVICE)(x)) < 1e-2


@pytest.mark.parametrize(("format", "name"), TORCH_FORMATS)
def test_torchs_formats(generic, format, name, tmp_path):
    need_format(format)
    (model, result), x = generic, tokens()
    module = load(result.save(tmp_path / name, format).path, format)
    assert relative_error(model(x), module(x)) < 1e-2
    if format == "aoti":
        with pytest.raises(RuntimeError):  # Without the check, this would crash the process.
            module(x.to("cpu" if x.is_cuda else "meta"))


@pytest.mark.parametrize(("format", "name"), [("onnx", "m.onnx"), ("openvino", "m.xml"), ("tvm", "m.so")])
def test_other_formats(generic, format, name, tmp_path):
    need_format(format)
    options = {} if format == "onnx" else {"device": "cpu"}
    assert 0 < generic[1].save(tmp_path / name, format, **options).error < 1e-2


@pytest.mark.parametrize(("target", "format"), [("native", "torchscript"), ("aoti", "aoti"), ("onnxruntime", "onnx")])
def test_timed_targets(target, format, tmp_path):
    """OpenVINO and TVM run on CPUs alone, and their own tests cover their targets."""
    need_format(format)
    if format == "onnx":
        need_onnx_on_the_device()
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(196, 64)).eval().to(DEVICE)
    result = castplan.convert(model, torch.randn(4, 8, 16, 16, device=DEVICE), target=target)
    assert result.report.verified_on.startswith(DEVICE.type)
    assert result.save(tmp_path / "m", format).error < 1e-2


@pytest.mark.parametrize("has_plan", [True, False])
def test_training(has_plan):
    def loss(outputs):
        return outputs.float().square().mean()

    model, x = network().train(), tokens(8)
    way = (
        {"plan": castplan.convert(model, [tokens(8), tokens(8)], loss=loss).plan} if has_plan else {"dtype": torch.half}
    )
    loss(model(x)).backward()
    expected, scaler = model.query.weight.grad, torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    model.zero_grad()
    with castplan.autocast(model, **way), Kernels() as kernels:
        value = loss(model(x))
    scaler.scale(value).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert kernels.dtypes_with(model.head.weight) == {torch.float16}
    assert relative_error(expected, model.query.weight.grad) < 5e-2


def test_a_loop_with_a_scaler_learns():
    model = Mlp(64).to(DEVICE)
    x, labels = torch.randn(32, 64, device=DEVICE), torch.randint(4, (32,), device=DEVICE)
    optimizer, scaler, losses = torch.optim.AdamW(model.parameters(), 1e-2), torch.amp.GradScaler(DEVICE.type), []
    for _ in range(20):
        with castplan.autocast(model, dtype=torch.float16):
            losses.append(nn.functional.cross_entropy(model(x), labels))
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[0] / 4


def test_underflow_without_a_scaler_is_refused():
    """On a GPU, backward runs in another thread."""
    model = Mlp(64).to(DEVICE)
    with castplan.autocast(model, dtype=torch.float16):
        loss = model(torch.randn(32, 64, device=DEVICE)).float().square().mean() * 1e-5
    with pytest.raises(castplan.CastplanError, match="GradScaler"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_hard_cases_hold_on_real_kernels(dtype):
    errors = {}
    for case in CASES:
        model, batches = case()
        module = castplan.convert(model.to(DEVICE), batches, dtype=dtype).module
        errors[case.__name__] = max(error_of(module, model, *(x.to(DEVICE) for x in batch)) for batch in batches)
    assert {name: error for name, error in errors.items() if error > 1e-2} == {}


def test_bfloat16():
    model, x = network(), tokens(5)
    result = castplan.convert(model, [tokens() for _ in range(3)], dtype=torch.bfloat16, tolerance=5e-2)
    for module in (result.module, castplan.apply(model, result.plan)):
        kernels = watch(module, x)
        assert kernels.dtypes("convolution") == {torch.bfloat16}
        assert relative_error(model(x), kernels.outputs) < 5e-2


def test_another_tolerance(generic):
    (model, result), x = generic, tokens(5)
    tighter = result.at(tolerance=result.report.error / 4)
    assert error_of(tighter.module, model, x) < error_of(result.module, model, x) / 2


def test_the_page_measures_the_stock_options(generic):
    page = generic[1].report.to_html()
    assert "autocast" in page
    assert ">not measured</td>" not in page


def test_an_audit_sees_the_low_kernels(generic):
    served = castplan.apply(generic[0], generic[1].plan)
    with castplan.audit(served) as audit:
        served(tokens())
    assert audit.low_share > 0.9
    assert audit.modules["recurrent"].low_flops > 0 or DEVICE.type == "cpu"


@pytest.mark.usefixtures("default_tf32")
def test_fp32_ops_are_exact_under_torchs_default_switches():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3)).eval().to(DEVICE), torch.randn(8, 64, 32, 32, device=DEVICE)
    result = castplan.convert(model, x, keep_fp32="0")
    with true_fp32():
        expected = model(x)
    served = castplan.apply(model, result.plan)
    for module in (result.module, served, torch.compile(result.module), torch.compile(served)):
        assert relative_error(expected, module(x)) < 1e-5
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("way", ["module", "served"])
def test_compiling(way):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().to(DEVICE)
    result, x = castplan.convert(model, noise(2, 9, 64)), torch.randn(3, 12, 64, device=DEVICE)
    module = result.module if way == "module" else castplan.apply(model, result.plan)
    assert 1e-5 < error_of(torch.compile(module, fullgraph=True), model, x) < 1e-2


@needs_gpu
@pytest.mark.parametrize("way", ["module", "served"])
def test_capture_in_a_cuda_graph(generic, way):
    (model, result), x = generic, tokens()
    module, graph = result.module if way == "module" else castplan.apply(model, result.plan), torch.cuda.CUDAGraph()
    with torch.no_grad():
        module(x)
        with torch.cuda.graph(graph):
            output = module(x)
    x.copy_(tokens())
    graph.replay()
    assert relative_error(model(x), output) < 1e-2


@needs_gpu
def test_the_clock_waits_for_the_gpu():
    x, done = torch.randn(8192, 8192, device=DEVICE), torch.cuda.Event()
    seconds_for(lambda: (x @ x, done.record()), DEVICE)
    assert done.query()


def with_factories():
    return Wrapped(
        lambda m, x: m.layer(x + torch.arange(8, device=x.device) / 8 + torch.tensor(0.5)), layer=nn.Linear(8, 8)
    )


@needs_gpu
@pytest.mark.parametrize(
    ("start", "end", "target"), [("cpu", "cuda", "generic"), ("cuda", "cpu", "generic"), ("cuda", "cpu", "native")]
)
def test_moving_between_devices(start, end, target, tmp_path):
    model, x = with_factories().to(start), torch.randn(4, 8)
    result = castplan.convert(model, noise(4, 8), target=target)
    assert result.report.verified_on.startswith(start)
    assert result.save(tmp_path / "m.pt2").error <= 1e-2
    assert relative_error(model(x.to(start)), result.module.to(end)(x.to(end))) < 1e-2


@needs_gpu
@pytest.mark.parametrize(("format", "name"), TORCH_FORMATS)
@pytest.mark.parametrize(("here", "there"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_saving_for_the_other_device(here, there, format, name, tmp_path):
    need_format(format, there)
    model = Mlp().to(here)
    saved = castplan.convert(model, noise(4, 16)).save(tmp_path / name, format, device=there)
    assert error_of(load(saved.path, format), model.to(there), torch.randn(5, 16, device=there)) < 1e-2


@pytest.mark.parametrize("origin", ["trace", "export"])
def test_a_graph_as_the_model(origin, tmp_path):
    model, x = network(), tokens()
    model.recurrent = Wrapped(lambda m, h: (h,))
    graph = torch.jit.trace(model, x) if origin == "trace" else torch.export.export(model, (x,))
    result = castplan.convert(graph, [tokens() for _ in range(3)])
    assert 0 < error_of(result.module, model, x) < 1e-2
    assert result.save(tmp_path / "m.pt").error < 1e-2


LAYERS = {
    "lstm": lambda: nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(16, 32, proj_size=8),
    "gru": lambda: nn.GRU(16, 32, 2, bias=False),
}


def recurrent(kind):
    return Wrapped(lambda m, x: m.layer(x)[0], layer=LAYERS[kind]()).to(DEVICE)


def blocks_of(module):
    return len({weight.untyped_storage().data_ptr() for weight in module.parameters()})


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "options", [{}, {"keep_fp32": "layer"}, {"dtype": "bfloat16", "tolerance": 5e-2}], ids=["low", "fp32", "bfloat16"]
)
def test_a_served_rnn_gives_cudnn_one_block_of_weights(kind, options):
    """cuDNN warns if it does not, and here that warning is an error."""
    model, x = recurrent(kind), torch.randn(4, 7, 16, device=DEVICE)
    result = castplan.convert(model, noise(4, 7, 16), **options)
    served = castplan.apply(model, result.plan)
    in_place = castplan.apply(copy.deepcopy(model), result.plan, inplace=True)
    moved = castplan.apply(copy.deepcopy(model).cpu(), result.plan).to(DEVICE)
    for module in (result.module, copy.deepcopy(result.module), served, in_place, moved):
        with torch.inference_mode():
            assert error_of(module, model, x) < options.get("tolerance", 1e-2)
        assert blocks_of(module) == 1 or not watch(module, x).count("_cudnn_rnn")


def test_an_rnn_is_timed_and_saved_with_one_block_of_weights(tmp_path):
    model, x = recurrent("lstm"), torch.randn(4, 7, 16, device=DEVICE)
    result = castplan.convert(model, noise(4, 7, 16), target="native")
    assert error_of(load(result.save(tmp_path / "m.pt").path, "torchscript"), model, x) < 1e-2


def test_a_served_rnn_takes_packed_sequences_and_can_be_pickled():
    model = LAYERS["lstm"]().eval().to(DEVICE)
    served = pickle.loads(pickle.dumps(castplan.apply(model, castplan.convert(model, noise(4, 7, 16)).plan)))
    packed = nn.utils.rnn.pack_sequence([torch.randn(length, 16, device=DEVICE) for length in (7, 4, 2)])
    assert 0 < relative_error(model(packed)[0].data, served(packed)[0].data) < 1e-2


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_plan", [True, False])
def test_training_an_rnn(kind, dtype, has_plan):
    def loss(outputs):
        return outputs.float().square().sum()

    def gradients():
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    model, x = recurrent(kind).train(), torch.randn(4, 7, 16, device=DEVICE)
    way = {"dtype": dtype}
    if has_plan:
        way = {"plan": castplan.convert(model, noise(4, 7, 16), loss=loss, dtype=dtype, tolerance=5e-2).plan}
    (loss(model(x)) + loss(model(-x))).backward()
    expected = gradients()
    model.zero_grad()
    with castplan.autocast(model, **way), Kernels() as kernels:
        value = loss(model(x)) + loss(model(-x))
    value.backward()
    assert kernels.dtypes("_cudnn_rnn", "mkldnn_rnn_layer", "addmm", "mm") == {dtype}
    assert relative_error(expected, gradients()) < 5e-2


@pytest.mark.parametrize("tolerance", [1e-2, 6e-4])
def test_a_stream(tolerance, tmp_path):
    model = nn.GRU(16, 64).eval().to(DEVICE)
    steps = [(x, torch.zeros(1, 1, 64)) for x in torch.randn(30, 1, 1, 16)]
    result = castplan.convert(model, castplan.Stream(steps, carry={"hx": 1}), tolerance=tolerance)
    expected = actual = torch.zeros(1, 1, 64, device=DEVICE)
    for x in torch.randn(30, 1, 1, 16, device=DEVICE):
        expected, actual = model(x, expected)[1], result.module(x, actual)[1]
    assert relative_error(expected, actual) < tolerance
    assert result.save(tmp_path / "m.pt2").error < tolerance


@pytest.fixture
def batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("batches").mkdir()
    for number in range(3):
        torch.save(tokens().cpu(), f"batches/{number}.pt")
    return f"--samples batches --device {DEVICE.type}"


@pytest.mark.parametrize("name", ["m.pt2", "m.pt"])
def test_the_command_line_converts_and_checks(batches, name, capfd):
    model = f"{__name__}:network"
    status, out, err = run_command(capfd, f"convert {model} {batches} -o {name} --report page.html --json")
    assert status == 0, err
    assert json.loads(out)["verified_on"].startswith(DEVICE.type)
    assert ".half()" in Path("page.html").read_text(encoding="utf-8")
    status, out, err = run_command(capfd, f"check {name} --against {model} {batches} --time --json")
    assert status == 0, err
    assert 0 < json.loads(out)["error"] < 1e-2
    assert list(json.loads(out)["speed"]["speedups"]) == ["on this machine"]


def test_doctor_examines_the_device(capfd):
    need("castplan")
    status, out, _ = run_command(capfd, "doctor --json")
    examined = {device["name"]: device for device in json.loads(out)["devices"]}
    assert status == 0
    assert all(examined[str(DEVICE)]["speedups"]["float16"].values())
