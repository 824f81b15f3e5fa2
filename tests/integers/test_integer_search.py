"""The search with integers, and plans that have them."""

import copy
import io
import json

import pytest
import torch
from integer_models import WORDS, plan_with, text_model, texts, with_scheme
from language_models import language_model, prompts_for
from loaders import load
from machines import Machine
from models import Wrapped
from oracle import relative_error, watch, weight_bytes
from torch import nn

import castplan
from castplan.process import timing_cache


def chain(width=256):
    """The first layer's weights have an outlier in each row, so that only it cannot take a scale for each row."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).eval().requires_grad_(False)
    model[0].weight[:, 0] = 20
    return model


def rows(count=8, width=256):
    return [
        torch.randn(64, width) * (torch.arange(width) > 0) + (torch.arange(width) == 0) * 1e-3 * torch.randn(64, 1)
        for _ in range(count)
    ]


def schemes_of(plan):
    return [op.scheme for op in plan.ops if op.key.name == "aten::linear"]


def test_each_tolerance_gets_its_own_mix_and_holds_on_new_data():
    model, sizes = chain(), []
    first = castplan.convert(model, rows(), dtype="int4", tolerance=1e-3)
    for tolerance in (1e-3, 2e-2, 0.15, 0.5):
        result = first.at(tolerance=tolerance)
        assert max(relative_error(model(x), result.module(x)) for x in rows(20)) <= tolerance
        assert 0.5 < result.report.predicted_error / result.report.error < 2
        assert weight_bytes(result.module) == result.report.weight_bytes
        sizes.append(result.report.weight_bytes / result.report.fp32_weight_bytes)
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[0] > 0.45
    assert sizes[-1] < 0.16


def test_a_size_limit_gives_the_least_error_that_fits():
    result = castplan.convert(chain(), rows(), dtype="int4", tolerance=None, max_size="240kB")
    assert weight_bytes(result.module) <= 240_000
    assert result.plan.integer_dtypes == ["int8", "int4"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_dtype_is_the_narrowest_that_is_used(monkeypatch, dtype):
    Machine(monkeypatch, int8=4)
    result = castplan.convert(chain(), rows(), target="native", dtype=dtype, tolerance=0.5)
    assert bool(watch(result.module, rows(1)[0]).count("qlinear_pointwise")) == (dtype == "int8")
    assert "int4" not in result.plan.integer_dtypes


@pytest.mark.parametrize(("speed", "layers"), [(4, 4), (0.5, 0)])
def test_native_has_integers_by_default_where_they_are_faster(monkeypatch, speed, layers):
    Machine(monkeypatch, int8=speed)
    result = castplan.convert(chain(), rows(), target="native", tolerance=0.5)
    assert watch(result.module, rows(1)[0]).count("qlinear_pointwise") == layers
    assert any("No layer is faster with integers" in note for note in result.report.notes) == (not layers)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("target", "fast", "kernel"),
    [("openvino", "int8 by token, convolution", "convolution"), ("onnxruntime", "int8 by token", "default")],
)
def test_a_runtime_gets_the_kernel_that_is_fastest_there(monkeypatch, tmp_path, target, fast, kernel):
    Machine(monkeypatch, int8=2, **{fast: 3})
    model = chain()
    result = castplan.convert(model, rows(), target=target, tolerance=4e-2)
    assert {(op.scheme, op.kernel) for op in result.plan.ops if op.scheme} == {("int8 by token", kernel)}
    assert result.report.chosen == "int8"
    assert "% int8 by token" in str(result.report)
    saved = result.save(tmp_path / ("m.xml" if target == "openvino" else "m.onnx"))
    assert max(relative_error(model(x), load(saved.path)(x)) for x in rows(3)) <= 4e-2


def test_native_times_convolutions_of_bytes_and_leaves_those_of_groups(monkeypatch):
    Machine(monkeypatch)
    monkeypatch.setattr(Machine, "once", lambda _, call: 1 / (1 + 3 * watch(call).count("qlinear_pointwise")))
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=4)).eval()
    samples = [torch.randn(4, 8, 12, 12) for _ in range(8)]
    result = castplan.convert(model, samples, target="native", dtype="int8", tolerance=0.1)
    assert watch(result.module, samples[0]).count("qlinear_pointwise") == 1


@pytest.mark.parametrize(("side", "products"), [(12, 0), (48, 1)])
def test_few_weights_are_worth_bytes_only_over_many_pixels(monkeypatch, side, products):
    Machine(monkeypatch)
    monkeypatch.setattr(Machine, "once", lambda _, call: 1 / (1 + 3 * watch(call).count("qlinear_pointwise")))
    samples = [torch.randn(4, 16, side, side) for _ in range(8)]
    result = castplan.convert(nn.Sequential(nn.Conv2d(16, 16, 3)).eval(), samples, target="native", tolerance=0.1)
    assert watch(result.module, samples[0]).count("qlinear_pointwise") == products


@pytest.mark.lengthy
def test_layers_that_cannot_have_bytes_have_bfloat16_where_openvino_computes_in_it(monkeypatch, tmp_path):
    Machine(monkeypatch, int8=4, bfloat16=2, **{"int8 by token": 4})
    model = chain()
    result = castplan.convert(model, rows(), target="openvino", tolerance=2.5e-2)
    assert result.report.chosen == "int8 and bfloat16"
    assert {op.scheme or op.dtype for op in result.plan.ops if op.key.name == "aten::linear"} == {
        "int8 by token",
        "bfloat16",
    }
    saved = result.save(tmp_path / "m.xml")
    assert max(relative_error(model(x), load(saved.path)(x)) for x in rows(3)) <= 2.5e-2


@pytest.mark.parametrize(("speed", "has_integers"), [(2.05, False), (2.4, True)])
def test_integers_lose_a_tie_with_16_bit_arithmetic(monkeypatch, speed, has_integers):
    Machine(monkeypatch, int8=speed, bfloat16=2)
    result = castplan.convert(chain(), rows(), target="native", tolerance=0.5)
    assert "int8" in result.report.speedups
    assert bool(result.plan.integer_dtypes) == has_integers


def test_pins_hold_and_a_width_that_has_no_groups_gets_another_scheme():
    model = nn.Sequential(nn.Linear(64, 50), nn.Linear(50, 33), nn.Linear(33, 64), nn.Linear(64, 64)).eval()
    result = castplan.convert(model, rows(width=64), dtype="int4", tolerance=None, keep_fp32="3")
    assert schemes_of(result.plan) == ["int4 weights", "int4 weights by row", "int8 weights", ""]
    assert torch.equal(result.module.state_dict()["3.weight"], model[3].weight)


def test_the_last_of_every_four_batches_shapes_nothing_and_is_judged():
    model, samples = text_model(), texts(8)
    plan = plan_with(model, samples, "generic", "int8 weights")

    def weights(batches):
        return castplan.convert(model, batches, plan=plan).module.state_dict()

    other = texts(1, seed=5)[0]
    same, changed = (weights([other if n == place else x for n, x in enumerate(samples)]) for place in (3, 2))
    assert relative_error(weights(samples), same) == 0
    assert not torch.equal(same["down_int8_weights"], changed["down_int8_weights"])
    assert castplan.convert(model, samples, plan=plan).report.held_out_batches == 2


def test_fixed_scales_that_the_unseen_batch_outgrows_are_not_used(monkeypatch):
    Machine(monkeypatch, int8=4)
    model, samples = chain(), rows(4)
    samples[-1] *= 5
    result = castplan.convert(model, samples, target="native", tolerance=5e-2)
    assert result.plan.integer_dtypes
    assert watch(result.module, samples[0]).count("qlinear_pointwise")
    assert relative_error(model(x := 5 * rows(1)[0]), result.module(x)) <= 5e-2


def test_padded_positions_do_not_shape_the_integers():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x, attention_mask):
            return self.layer(x) * attention_mask[..., None]

    model, mask = Masked().eval(), (torch.arange(40) < torch.tensor([[40], [25]])).long()
    clean = [{"x": torch.randn(2, 40, 64) * torch.rand(64), "attention_mask": mask} for _ in range(4)]
    noisy = [batch | {"x": batch["x"] + 99 * (1 - mask[..., None])} for batch in clean]
    other = [batch | {"x": batch["x"] + 99 * mask[..., None]} for batch in clean]
    weights = [
        castplan.convert(model, each, dtype="int8", tolerance=None).module.state_dict()
        for each in (clean, noisy, other)
    ]
    assert relative_error(weights[0], weights[1]) == 0
    assert relative_error(weights[0], weights[2]) > 0


def test_one_batch_is_rounded_plainly_and_says_so():
    result = castplan.convert(chain(), rows(1), dtype="int8", tolerance=0.2)
    assert any("plainly rounded" in note for note in result.report.notes)
    assert weight_bytes(result.module) < 0.45 * weight_bytes(chain())
    assert not any("gain" in name or "offset" in name for name in result.module.state_dict())


def test_shaping_is_folded_into_the_norm_before():
    model, x = text_model(), texts(seed=2)[0]
    result = with_scheme(model, texts(), "onnxruntime", "int8 with fixed scales")
    assert "norm.weight_folded" in result.module.state_dict()
    assert not any(name.startswith(("up.", "gate.")) and "gain" in name for name in result.module.state_dict())
    assert relative_error(model(x), result.module(x)) < 0.04


def test_a_plan_on_retrained_weights_gives_the_same_bytes_each_time(tmp_path):
    plan_with(text_model(), texts(), "onnxruntime", "rotated int8 by token", tolerance=0.05).save(
        tmp_path / "plan.json"
    )
    assert '"scheme": "rotated int8 by token"' in (tmp_path / "plan.json").read_text()
    retrained, x = text_model(seed=3), texts(seed=2)[0]
    first, second = (castplan.convert(retrained, texts(), plan=tmp_path / "plan.json").module for _ in range(2))
    assert relative_error(first.state_dict(), second.state_dict()) == 0
    assert 1e-3 < relative_error(retrained(x), first(x)) < 0.05


def test_a_plan_that_no_longer_holds_names_the_op_that_got_worse():
    model, samples = chain(), [torch.randn(64, 256) for _ in range(4)]
    model[0].weight[:, 0] = 0
    plan = castplan.convert(model, samples, dtype="int8", tolerance=2e-2).plan
    model[1].weight[0], model[1].bias[0], model[2].weight[:, 0] = 0, 0, 1e3
    with pytest.raises(castplan.ToleranceError, match=r"now comes from: aten::linear in 2 \((9\d|100)%\)\."):
        castplan.convert(model, samples, plan=plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tvm"}, 'target="tvm" has float schemes alone'),
        ({"target": "aoti"}, 'target="aoti" has float schemes alone'),
        ({"target": "onnxruntime", "cpu": "graviton3"}, "CPU graviton3 has float schemes alone"),
        ({"loss": torch.sum}, "Training has float schemes alone"),
    ],
)
def test_what_has_no_integers_says_so(options, message):
    with pytest.raises(castplan.CastplanError, match=message):
        castplan.convert(chain(), rows(1), dtype="int8", **options)


def test_a_model_with_no_layer_for_integers_says_so():
    with pytest.raises(castplan.CastplanError, match="no layer that can have int8 weights"):
        castplan.convert(Wrapped(lambda m, x: x @ x.T), rows(1), dtype="int8")


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("", "", {"dtype": "float16"}, "dtype='float16' conflicts with the plan, which has int8"),
        ('"int8 weights"', '"int9"', {}, "the scheme of .* is 'int9'. It must be"),
        ('"scheme": "int8 weights"', '"scheme": "int4 weights"', {}, "shares its input or its weight"),
    ],
)
def test_a_plan_that_contradicts_itself_or_the_options(tmp_path, old, new, options, message):
    text = plan_with(text_model(), texts(), "generic", "int8 weights").to_json()
    (tmp_path / "plan.json").write_text(text.replace(old, new, 1))
    with pytest.raises(castplan.CastplanError, match=message):
        castplan.convert(text_model(), texts(), plan=tmp_path / "plan.json", **options)


def test_fixed_scales_cannot_be_applied_with_too_few_samples():
    plan = plan_with(text_model(), texts(), "onnxruntime", "int8 with fixed scales")
    with pytest.raises(castplan.CastplanError, match="needs more samples than these"):
        castplan.convert(text_model(), texts(1), plan=plan)


@pytest.mark.parametrize(("target", "kernel"), [("openvino", "convolution"), ("native", "prepacked-int8")])
def test_the_module_can_be_copied_pickled_and_explained(target, kernel):
    model, x, file = text_model(), texts(seed=2)[0], io.BytesIO()
    result = with_scheme(model, texts(), target, "rotated int8 by token", kernel)
    torch.save(result.module, file)
    for twin in (copy.deepcopy(result.module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(x), result.module(x))
    with pytest.raises(IndexError):
        result.module(torch.full((1, 2), WORDS))
    assert "rotated int8 by token" in result.report.to_html()
    assert len(json.loads(json.dumps(result.report.to_dict()))["integer_ops"]) == 5


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "openvino"), pytest.param("t5", "onnx", marks=pytest.mark.slow)]
)
def test_generation(tmp_path, kind, format):
    model = language_model(kind)
    result = castplan.convert(
        model, [prompts_for(model, 30, 22) for _ in range(4)], task="generate", dtype="int8", tolerance=0.05
    )
    assert result.report.weight_ratio < 0.4
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompts = prompts_for(model, 7, 4)
    assert (
        1e-4 < relative_error(*(each.generate(**prompts, **options).logits for each in (model, result.module))) < 0.05
    )
    assert result.save(tmp_path / "folder", format).error < 0.05


@pytest.mark.parametrize("content", [b"", b"{", b'{"key": "another machine", "seconds": {"a": 9.0}}', None])
def test_times_that_are_damaged_or_foreign_are_measured_again(tmp_path, monkeypatch, content):
    monkeypatch.setattr(timing_cache, "timings_folder", lambda: tmp_path)
    assert timing_cache.remembered("work", ["a"], lambda: {"a": 1.0}) == {"a": 1.0}
    assert timing_cache.remembered("work", ["a"], lambda: {"a": 2.0}) == {"a": 1.0}
    (file,) = tmp_path.glob("*.json")
    file.write_bytes(file.read_bytes().replace(b"1.0", b"-1.0") if content is None else content)
    assert timing_cache.remembered("work", ["a"], lambda: {"a": 3.0}) == {"a": 3.0}
    monkeypatch.setattr(timing_cache, "this_machine", lambda: ("another",))
    assert timing_cache.remembered("work", ["a"], lambda: {"a": 4.0}) == {"a": 4.0}


def test_a_layer_that_gets_no_rows_keeps_its_floats():
    def forward(m, x):
        rare = torch.nonzero(x[:, 0] > 50)[:, 0]
        return m.common(x).index_add(0, rare, m.expert(x[rare]))

    model = Wrapped(forward, common=nn.Linear(128, 128), expert=nn.Linear(128, 128))
    *samples, unseen = torch.randn(5, 16, 128)
    result = castplan.convert(model, samples, dtype="int8", tolerance=5e-2)
    assert [op.key.module for op in result.plan.ops if op.scheme] == ["common"]
    unseen[0, 0] = 51
    assert 0 < relative_error(model(unseen), result.module(unseen)) < 5e-2
