import numpy
import pytest
import torch
import torch.nn.functional as F
from models import Cancelling, Mlp, Wrapped, noise
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import castplan


def refused(message, model, samples, **options):
    with pytest.raises(castplan.CastplanError, match=message) as caught:
        castplan.convert(model, samples, **options)
    return caught.value


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "No samples were given"),
        ([], "No samples were given"),
        (iter(()), "empty or already used up"),
        ((), "holds no tensor"),
        (torch.zeros(0, 16), "no tensor with any data"),
        ("some text", "cannot be a str"),
        (["some text"], "tokenizer"),
        (numpy.zeros((4, 16)), "torch.from_numpy"),
        ({"xx": torch.ones(4, 16)}, 'no argument "xx". Did you mean "x"'),
        (
            DataLoader(TensorDataset(torch.ones(4, 16), torch.ones(4))),
            r"labels.*batch\[:1\] for batch in loader",
        ),
        (torch.ones(4, 15), r"(?s)FP32 model itself fails.*models.py:\d+.*shapes and dtypes"),
        (torch.ones(4, 16).double(), "(?s)FP32 model itself fails.*dtypes"),
        ([torch.ones(4, 16), torch.ones(4, 15)], r"Batch 2 does not fit.*x: dimension 1 must be 16.*\(4, 15\)"),
        ([torch.ones(4, 16), torch.ones(4, 2, 16)], "Batch 2 does not fit.*x is a 3-D"),
        (
            [torch.ones(4, 16), torch.full((4, 16), torch.nan)],
            "gives NaN in output on batch 2, first seen in x",
        ),
    ],
)
def test_bad_samples(samples, message):
    refused(message, Mlp(), samples)


def test_a_list_meant_as_arguments():
    refused(
        "missing a required argument.*list is read as several batches",
        nn.Bilinear(4, 4, 4),
        noise(2, 4, count=2),
    )


def test_batches_that_differ_in_a_fixed_argument():
    model = Wrapped(lambda m, x, gain: x * gain)
    refused("Batch 2.*is 3, but the graph was captured for 2", model, [(torch.ones(2), 2), (torch.ones(2), 3)])


def test_an_index_out_of_range_in_a_later_batch():
    refused("itself fails on batch 2", nn.Embedding(4, 4), [torch.tensor([1, 2]), torch.tensor([1, 9])])


def test_nan_from_the_model_names_the_op():
    model = Wrapped(lambda m, x: m.layer(x).log(), layer=nn.Linear(8, 8))
    refused(r"FP32 model itself gives NaN.*aten::log \(models.py:\d+\)", model, noise(4, 8))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(0.1), "Dropout is active in 1"),
        (nn.Dropout1d(0.1), "Dropout is active in 1"),
        (nn.TransformerEncoderLayer(8, 2, 8), "Dropout is active in 1"),
        (nn.LSTM(8, 8, num_layers=2, dropout=0.1), "Dropout is active in 1"),
        (nn.BatchNorm1d(3), "Batch norm updates its statistics in 1"),
        (nn.InstanceNorm1d(3, track_running_stats=True), "Batch norm updates its statistics in 1"),
    ],
)
def test_training_mode(layer, message):
    model = nn.Sequential(nn.Linear(8, 8), layer)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    refused(rf"{message}.*model.eval\(\)", model, noise(4, 3, 8))
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())


def test_training_is_judged_by_the_graph_and_not_by_the_flag():
    refused("Dropout is active", Wrapped(lambda m, x: F.dropout(x, 0.5)), noise(4, 8))
    decomposed = torch.export.export(nn.BatchNorm1d(8), (torch.randn(4, 8),)).run_decompositions()
    refused("Batch norm updates", decomposed, noise(4, 8))
    harmless = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.0), nn.BatchNorm1d(8, track_running_stats=False))
    assert castplan.convert(harmless, noise(4, 8)).report.lowered_share == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.export.export(Mlp().half(), (torch.ones(4, 16).half(),)), r"already in half.*model.float\(\)"),
        (Mlp().double(), "float64"),
        (Mlp().to("meta"), "no data"),
        (nn.LazyLinear(4), "no data"),
        (Mlp, "must be an nn.Module"),
        ("missing.pt2", "no model file"),
    ],
)
def test_bad_models(model, message):
    refused(message, model, noise(4, 16))


def test_a_converted_model_is_already_in_half():
    refused("already in half", castplan.convert(Mlp(), noise(4, 16)).module, noise(4, 16))


def test_a_failed_capture_leaves_no_hook_on_other_modules():
    before = dict(torch.nn.modules.module._global_buffer_registration_hooks)
    refused("cannot capture", Wrapped(lambda m, x: torch.tensor(x.numpy())), noise(4))
    assert torch.nn.modules.module._global_buffer_registration_hooks == before


def test_a_model_that_cannot_be_captured_shows_the_users_line(capfd):
    def forward(m, x):
        if x.sum() > 0:
            return x
        return -x

    refused(
        r"(?s)depends on a tensor's values.*test_bad_input.py:\d+.*if x.sum\(\) > 0:.*torch.cond",
        Wrapped(forward),
        noise(4),
    )
    refused(r"(?s)cannot capture.*x.numpy\(\)", Wrapped(lambda m, x: torch.tensor(x.numpy())), noise(4))
    assert capfd.readouterr() == ("", "")


def test_a_written_buffer_that_overlaps_another():
    cache = torch.zeros(2, 4)
    model = Wrapped(lambda m, x: m.cache.add_(x)[0] + m.row, cache=cache, row=cache[1])
    refused("writes to cache, which shares memory with row", model, noise(4))
    assert not cache.any()


def test_a_graph_that_differs_from_the_model():
    refused("does not compute what the model does", Wrapped(lambda m, x: x * numpy.random.rand()), noise(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_fp32": "bodys.*"}, r'keep_fp32: "bodys.\*" matches no module. Did you mean "body.\*"'),
        ({"force_low": "haed"}, 'force_low: "haed" matches no module. Did you mean "head"'),
        ({"keep_fp32": "relu"}, 'Did you mean "aten::relu"'),
        ({"keep_fp32": "aten::liner"}, 'Did you mean "aten::linear"'),
        ({"keep_fp32": nn.Conv2d}, "Conv2d.*matches no module"),
        ({"keep_fp32": nn.Linear(2, 2)}, "not part of the model"),
        ({"keep_fp32": 3}, "not a selector"),
        ({"keep_fp32": "body", "force_low": "body.0"}, "both select aten::linear in body.0"),
        ({"dtype": torch.float64}, "dtype must be one of 'auto', 'float16', 'bfloat16', 'int8', 'int4', not 'float64'"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"metric": "l1"}, "metric must be one of"),
        ({"metric": lambda one: 0}, "The metric failed"),
        ({"metric": lambda reference, outputs: 1}, "With every op in FP32 the error is still 1.0e0"),
        ({"target": "gpu"}, "target must be one of"),
        ({"io": "half"}, "io must be one of"),
        ({"dynamic_shapes": {"y": None}}, "(?s)Check dynamic_shapes"),
        ({"plan": 3}, "plan must be"),
        ({"plan": "missing.json"}, "Cannot read the plan"),
    ],
)
def test_bad_options(options, message):
    refused(message, Mlp(), noise(4, 16), **options)


def test_force_low_out_of_reach_gives_the_figure():
    message = r"force_low \(fragile\) puts the tolerance out of reach.* the error is \d\.\de-\d"
    assert isinstance(refused(message, Cancelling(), noise(4, 16), force_low="fragile"), castplan.ToleranceError)


def test_force_low_on_an_op_with_no_low_kernel():
    model = Wrapped(lambda m, x: torch.fft.rfft(x).abs())
    refused("only ops that must stay FP32", model, noise(4, 6), force_low="aten::fft_rfft")
    model = Wrapped(lambda m, x: torch.special.bessel_j0(x))
    refused("fails in float16", model, noise(4, 6), force_low="aten::special_bessel_j0")


def test_truncated_and_foreign_model_files(tmp_path, capfd):
    path = tmp_path / "m.pt2"
    torch.export.save(torch.export.export(Mlp(), (torch.randn(4, 16),)), path)
    path.write_bytes(path.read_bytes()[:-100])
    refused("truncated", path, noise(4, 16))
    torch.save(Mlp().state_dict(), path)
    refused("holds weights but no graph", path, noise(4, 16))
    assert capfd.readouterr() == ("", "")


def test_bad_calls_to_the_result():
    module = castplan.convert(Mlp(), noise(4, 16)).module
    x = torch.randn(4, 16)
    for call, message in (
        (lambda: module(), '"x" is missing'),
        (lambda: module(x, x=x), "both by position and by name"),
        (lambda: module(x, mask=x), 'without the argument "mask"'),
        (lambda: module(x.half()), "captured for a 2-D torch.float32 tensor"),
        (module.half, "cannot be cast"),
        (module.float, "cannot be cast"),
    ):
        with pytest.raises(castplan.CastplanError, match=message):
            call()
    assert module(x).isfinite().all()
