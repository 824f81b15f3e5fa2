"""TorchScript as the model: scripted or traced, as a module or as a file with no source."""

import io
import subprocess
import sys

import pytest
import torch
from failure_cases import CASES
from loaders import load
from models import Mlp, noise, scaled
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn

import castplan

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def without_source(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


def scripted(model):
    return without_source(torch.jit.script(model.eval()))


# Stock torch cannot trace a view as another dtype, or torch.cond.
UNTRACEABLE = ("bitcast_depends_on_element_width", "overflow_in_rarely_taken_branch")


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.__name__ not in UNTRACEABLE], ids=lambda case: case.__name__
)
@pytest.mark.lengthy
def test_failure_cases_as_traced_input(case):
    model, batches = case()
    with torch.no_grad():
        traced = torch.jit.trace(model, batches[0], check_trace=False)
    module = without_source(castplan.convert(traced, batches).module)
    for batch in batches:
        kernels = watch(module, *batch)
        assert kernels.dtypes_with(model.safe.weight) == {torch.float16}
        assert relative_error(model(*batch), kernels.outputs) <= 1e-2


class Dynamic(nn.Module):
    """The branch and the number of trips depend on the data, and one branch overflows."""

    def __init__(self):
        super().__init__()
        self.calm, self.step = nn.Linear(256, 256), nn.Linear(256, 256)
        self.wild = scaled(nn.Linear(256, 256), 2000)

    def forward(self, x, budget):
        if x.mean() > 0:
            energy = self.wild(x).square()
            h = energy / energy.mean()
        else:
            h = self.calm(x)
        trips = 0
        while budget > trips:
            h = h + self.step(h).tanh()
            trips += 1
        return h, trips


def dynamic_batch(sign, trips, rows=4):
    return sign * torch.rand(rows, 256), torch.tensor(trips)


def test_a_data_dependent_branch_and_loop_from_a_file(tmp_path):
    model = Dynamic().eval()
    torch.jit.script(model).save(tmp_path / "in.pt")
    result = castplan.convert(tmp_path / "in.pt", [dynamic_batch(1, 2), dynamic_batch(-1, 3)])
    saved = result.save(tmp_path / "out.pt")
    assert saved.path.stat().st_size < 0.52 * (tmp_path / "in.pt").stat().st_size

    module = torch.jit.load(saved.path)
    for sign in (1, -1):
        for trips in (0, 1, 7):
            batch = dynamic_batch(sign, trips, rows=9)
            kernels = watch(module, *batch)
            assert relative_error(model(*batch), kernels.outputs) < 1e-2
            assert kernels.dtypes_with(model.step.weight) == ({torch.float16} if trips else set())
    reasons = {(op.key.name, op.rule) for op in result.plan.ops if not op.lowered}
    assert {("aten::square", "exponential"), ("prim::Loop", "loop")} <= reasons
    assert all(op.reason and op.source for op in result.plan.ops if not op.lowered)

    with pytest.raises(
        castplan.CastplanError, match=r"pt2 format cannot hold.*\(test_torchscript_input.py:\d+\).*as \.pt"
    ):
        result.save(tmp_path / "out.pt2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.pt", "out.pt"]


def test_a_branch_that_no_sample_took_stays_fp32():
    model = Dynamic().eval()
    result = castplan.convert(scripted(model), dynamic_batch(-1, 1))
    batch = dynamic_batch(1, 2)
    assert watch(result.module, *batch).dtypes_with(model.wild.weight) == {torch.float32}
    assert error_of(result.module, model, *batch) < 1e-2
    assert "No sample took a branch" in str(result.report)
    with pytest.raises(castplan.CastplanError, match="no sample reached it"):
        castplan.convert(scripted(model), dynamic_batch(-1, 1), force_low="wild")


def test_an_eager_model_that_only_scripts_goes_that_way_and_says_so():
    model = Dynamic().eval()
    result = castplan.convert(model, iter([dynamic_batch(1, 2), dynamic_batch(-1, 3)]), keep_fp32=model.calm)
    assert "went through torch.jit.script" in str(result.report)
    assert watch(result.module, *dynamic_batch(-1, 1)).dtypes_with(model.calm.weight) == {torch.float32}
    assert error_of(result.module, model, *dynamic_batch(1, 5)) < 1e-2


def test_a_pin_on_the_model_holds_through_scripting():
    model = Dynamic().eval()
    castplan.keep_fp32(model, "step")
    kernels = watch(castplan.convert(model, dynamic_batch(-1, 2)).module, *dynamic_batch(-1, 1))
    assert kernels.dtypes_with(model.step.weight) == {torch.float32}
    assert kernels.dtypes_with(model.calm.weight) == {torch.float16}


@pytest.mark.parametrize("selector", ["body.2", "body.[2]", nn.LayerNorm, "aten::layer_norm"])
def test_selectors(selector):
    model = Mlp()
    kernels = watch(castplan.convert(scripted(model), noise(4, 16), keep_fp32=selector).module, torch.randn(4, 16))
    assert kernels.dtypes_with(model.head.weight) == {torch.float16}
    pinned = (
        kernels.dtypes_with(model.body[2].weight) if "body" in str(selector) else kernels.dtypes("native_layer_norm")
    )
    assert pinned == {torch.float32}


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(16, 8)

    def early(self, x):
        if x.size(0) > 100:
            raise ValueError("too many rows")
        for _ in range(3):
            x = self.first(x)
            if x.sum() > 0:
                return x
        return -x

    def forward(self, xs: list[torch.Tensor], pair: tuple[torch.Tensor, float], mask: torch.Tensor | None = None):
        parts: list[torch.Tensor] = []
        for x in xs:
            parts.append(self.first(x))
        hidden = self.first(pair[0])
        held = [hidden]
        held[0].mul_(pair[1])  # reaches `hidden` through the list
        left, right = hidden.chunk(2, -1)
        left += 1
        joined = self.second(torch.cat([hidden, self.early(hidden)], -1))
        attended = nn.functional.scaled_dot_product_attention(joined, joined, joined, attn_mask=mask)
        return {"parts": torch.cat(parts), "attended": attended, "zeros": right.new_zeros(2, dtype=joined.dtype) + 1}


@torch.no_grad()
def test_lists_tuples_optionals_early_returns_and_writes_through_aliases():
    model = Containers()
    result = castplan.convert(scripted(model), [(noise(3, 8, count=n), (torch.randn(4, 8), 3.0)) for n in (1, 2, 3)])
    for mask in (None, torch.ones(5, 5).tril().bool(), -1e9 * torch.ones(5, 5).triu(1)):
        batch = noise(2, 8, count=4), (torch.randn(5, 8), 2.0), mask
        kernels = watch(result.module, *batch)
        assert kernels.dtypes_with(model.second.weight) == {torch.float16}
        assert relative_error(model(*batch), kernels.outputs) < 1e-2
        assert {tensor.dtype for tensor in kernels.outputs.values()} == {torch.float32}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.other = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.calls, self.last = 0, torch.zeros(8)

    def forward(self, x):
        h = self.layer(x + self.last)
        self.total += h.sum(0)
        self.calls += 1
        self.last = h[0]
        return self.layer(h + self.total) * self.calls

    @torch.jit.export
    def encode(self, x):
        return self.other(self.layer(x))

    @torch.jit.export
    def reset(self):
        self.calls = 0
        self.total.zero_()


def test_mutable_attributes_and_methods_with_no_samples(tmp_path):
    model = Stateful()
    original = scripted(model)
    result = castplan.convert(original, noise(4, 8))
    assert original.calls == 0
    assert not original.total.any()
    assert "These methods had no samples: encode, reset" in str(result.report)

    result.module(torch.randn(4, 8))
    module = torch.jit.load(result.save(tmp_path / "m.pt").path)
    for step in range(5):
        if step == 3:
            module.reset(), model.reset()
        assert error_of(module, model, torch.randn(4, 8)) < 1e-2
    assert module.calls == model.calls == 2
    for converted in (result.module, module):
        with pytest.raises(torch.jit.Error, match=r"encode had no samples.*methods=\{'encode': samples\}"):
            converted.encode(torch.randn(4, 8))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.left(x)

    @torch.jit.export
    def other_side(self, x):
        return self.right(x + 1000)


def test_a_method_with_no_samples_and_weights_of_its_own_is_exact(tmp_path):
    model, x = scripted(TwoTowers()), torch.randn(4, 8)
    result = castplan.convert(model, noise(4, 8))
    assert result.report.lowered_share == 1
    for converted in (result.module, torch.jit.load(result.save(tmp_path / "m.pt").path)):
        assert torch.equal(converted.other_side(x), model.other_side(x))


def test_several_methods_are_converted_together(tmp_path):
    model = Stateful()
    result = castplan.convert(scripted(model), noise(4, 8), methods={"encode": noise(4, 8)})
    module = torch.jit.load(result.save(tmp_path / "m.pt").path)
    assert watch(module.encode, torch.randn(4, 8)).dtypes("addmm") == {torch.float16}
    assert error_of(module.encode, model.encode, torch.randn(4, 8)) < 1e-2
    with pytest.raises(castplan.CastplanError, match=r'no method "encoder"\. Did you mean "encode"'):
        castplan.convert(scripted(model), None, methods={"encoder": noise(4, 8)})


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout())
        self.rnn, self.head = nn.LSTM(16, 16, batch_first=True), scaled(nn.Linear(16, 4), 1e6)
        nn.init.normal_(self.features[1].running_mean)

    def forward(self, image):
        h = self.features(image)
        h = h.view(h.size(0), h.size(1), h.size(2) * h.size(3)).transpose(1, 2)
        return self.head(self.rnn(h[:, : h.size(1) // 2] * 0.5)[0])


@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.lengthy
def test_without_control_flow_it_reaches_other_formats_with_free_sizes(how, suffix, tmp_path):
    model, x = Network().eval(), torch.randn(2, 3, 6, 6)
    result = castplan.convert(scripted(model) if how == "scripted" else without_source(torch.jit.trace(model, x)), x)
    kernels = watch(result.module, x)
    assert kernels.dtypes("convolution", "addmm", "mm") == {torch.float16}
    assert not kernels.count("native_batch_norm")
    assert weight_bytes(result.module) <= weight_bytes(model) / 2
    assert error_of(load(result.save(tmp_path / f"m{suffix}").path), model, torch.randn(3, 3, 8, 7)) < 1e-2


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        levels: dict[str, torch.Tensor] = {}
        for layer in self.layers:
            x = layer(x)
            levels[f"p{len(levels)}"] = x
        return levels


def test_keys_that_are_made_by_formatting_stay_apart():
    model, x = Pyramid().eval(), torch.randn(4, 8)
    levels = castplan.convert(scripted(model), x, outputs="p*").module(x)
    assert list(levels) == ["p0", "p1"]
    assert all(relative_error(want, levels[name]) < 1e-2 for name, want in model(x).items())


def test_an_autocast_region_that_the_author_disabled():
    class Guarded(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.guarded = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            h = self.first(x)
            with torch.autocast("cuda", enabled=False):
                return self.guarded(h.float())

    model = Guarded()
    kernels = watch(castplan.convert(scripted(model), noise(4, 8)).module, torch.randn(4, 8))
    assert kernels.dtypes_with(model.guarded.weight) == {torch.float32}
    assert kernels.dtypes_with(model.first.weight) == {torch.float16}


def test_the_result_moves_keeps_low_io_and_shares_nothing():
    model = Mlp()
    traced = torch.jit.trace(model, torch.randn(4, 16))
    module = castplan.convert(traced, noise(4, 16), io="low", keep_fp32="norm").module.eval()
    assert module(torch.randn(4, 16)).dtype == torch.float16
    assert not {x.data_ptr() for x in module.parameters()} & {x.data_ptr() for x in model.parameters()}
    assert module.to("meta")(torch.randn(4, 16, device="meta")).is_meta


def test_native_and_saved_plans(tmp_path):
    model, samples = scripted(Mlp(256)), noise(8, 256)
    result = castplan.convert(model, samples, target="native")
    result.plan.save(tmp_path / "plan.json")
    again = castplan.convert(model, samples, plan=tmp_path / "plan.json")
    assert error_of(again.module, result.module, samples[0]) < 1e-5
    assert error_of(result.module, model, samples[0]) < 1e-2


def test_bad_input(tmp_path):
    model, x = scripted(Mlp()), torch.randn(4, 16)
    (tmp_path / "cut.pt").write_bytes(model.save_to_buffer()[:2000])
    torch.save(Mlp().state_dict(), tmp_path / "weights.pt")
    for arguments, options, message in (
        ((model, torch.randn(4, 5)), {}, "FP32 model itself fails on batch 1.*cannot be multiplied"),
        ((model, {"y": x}), {}, 'has no argument "y"'),
        ((model, (x, x)), {}, "surplus is labels"),
        ((model, x), {"dynamic_shapes": ({0: None},)}, "Leave dynamic_shapes out"),
        ((model, x), {"keep_fp32": "haed"}, 'Did you mean "head"'),
        ((scripted(Mlp().half()), x.half()), {}, "already in half"),
        ((torch.jit.script(nn.Sequential(nn.Linear(16, 4), nn.Dropout())), x), {}, "Dropout is active"),
        ((torch.jit.script(nn.BatchNorm1d(16)), x), {}, r"model\.eval\(\)"),
        ((tmp_path / "cut.pt", x), {}, "truncated"),
        ((tmp_path / "weights.pt", x), {}, "weights but no graph"),
        ((Mlp(), x), {"methods": {"other": x}}, 'has no method "other"'),
    ):
        with pytest.raises(castplan.CastplanError, match=message):
            castplan.convert(*arguments, **options)


def test_the_file_holds_nothing_of_castplan(tmp_path):
    castplan.convert(scripted(Mlp()), noise(4, 16)).save(tmp_path / "m.pt")
    code = "import sys, torch; sys.modules['castplan'] = None; torch.jit.load('m.pt').eval()(torch.ones(2, 16))"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


class OtherWhenScripted(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)
        y = y if y.sum() > 0 else -y
        if torch.jit.is_scripting():
            return torch.jit.annotate(dict[str, torch.Tensor], {}), y
        else:
            return y


def test_a_structure_that_scripting_changes_is_noted():
    result = castplan.convert(OtherWhenScripted(8, 8), torch.randn(4, 8))
    assert any("arranges its outputs differently" in note for note in result.report.notes)
