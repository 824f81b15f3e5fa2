"""Every kind of op, format and target on the GPU, or on the CPU if there is none. `make gpu` runs these."""

import copy

import onnxruntime
import pytest
import torch
from language_models import language_model, prompts_for
from loaders import load
from models import Wrapped
from oracle import Kernels, relative_error, watch
from torch import nn

import castplan
from castplan.process.tf32 import true_fp32

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# On a CPU they repeat the tests of each format and target.
pytestmark = [pytest.mark.device, pytest.mark.slow, pytest.mark.filterwarnings("error:RNN module weights are not part")]


@pytest.fixture(autouse=True)
def _exact_references():
    with true_fp32():
        yield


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


def skip_unless_it_can_run(format):
    if (
        DEVICE.type == "cuda"
        and format == "onnx"
        and "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
    ):
        pytest.skip("needs the extra onnx-gpu")


def test_the_module_and_the_served_model(generic):
    (model, result), x = generic, tokens(5)
    for module in (result.module, castplan.apply(model, result.plan)):
        kernels = watch(module, x)
        assert kernels.dtypes("convolution") == {torch.float16}
        assert relative_error(model(x), kernels.outputs) < 1e-2
    moved = copy.deepcopy(result.module).cpu()
    assert relative_error(model(x), moved(x.cpu())) < 1e-2
    assert relative_error(model(x), moved.to(DEVICE)(x)) < 1e-2


@pytest.mark.parametrize(("format", "name"), [("pt2", "m.pt2"), ("torchscript", "m.pt"), ("aoti", "m.pt2")])
def test_torchs_formats(generic, format, name, tmp_path):
    (model, result), x = generic, tokens()
    module = load(result.save(tmp_path / name, format).path, format)
    assert relative_error(model(x), module(x)) < 1e-2
    if format == "aoti":
        with pytest.raises(RuntimeError):  # Without the check, this would crash the process.
            module(x.to("cpu" if x.is_cuda else "meta"))


@pytest.mark.parametrize(("format", "name"), [("onnx", "m.onnx"), ("openvino", "m.xml"), ("tvm", "m.so")])
def test_other_formats(generic, format, name, tmp_path):
    skip_unless_it_can_run(format)
    options = {} if format == "onnx" else {"device": "cpu"}
    assert 0 < generic[1].save(tmp_path / name, format, **options).error < 1e-2


@pytest.mark.parametrize(("target", "format"), [("native", "torchscript"), ("aoti", "aoti"), ("onnxruntime", "onnx")])
def test_timed_targets(target, format, tmp_path):
    """OpenVINO and TVM run on CPUs alone, and their own tests cover their targets."""
    skip_unless_it_can_run(format)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(196, 64)).eval().to(DEVICE)
    result = castplan.convert(model, torch.randn(4, 8, 16, 16, device=DEVICE), target=target)
    assert result.report.verified_on.startswith(DEVICE.type)
    assert result.save(tmp_path / "m", format).error < 1e-2


def test_generation():
    model = language_model("gpt2").to(DEVICE)
    prompts = {name: each.to(DEVICE) for name, each in prompts_for(model, 5, 3).items()}
    served = castplan.convert(model, [prompts], task="generate").module
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert 0 < relative_error(*(each.generate(**prompts, **options).logits for each in (model, served))) < 1e-2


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
