"""`castplan.apply` and `castplan.autocast`: a plan on the original Python model."""

import copy
import pickle
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from models import Cancelling, Mlp, Wrapped, noise, scaled
from oracle import error_of, relative_error, watch, weight_bytes
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import castplan
from castplan import CastplanError

FP32, HALF = torch.float32, torch.float16


class Adapting(nn.Module):
    """Tied weights, an overflowing layer, and code that adapts to its weights' dtypes as T5's does."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight = self.table.weight
        self.up, self.down = scaled(nn.Linear(32, 64), 3e3), scaled(nn.Linear(64, 32), 3e3)
        self.norm = nn.BatchNorm1d(32)
        self.eval()

    def forward(self, tokens):
        h = self.up(self.table(tokens)).relu() * 100
        h = self.down(h.to(self.down.weight.dtype))
        return self.head(self.norm(h / 1e8))


def tokens():
    return torch.randint(50, (6,))


@pytest.fixture(scope="module")
def adapting():
    torch.manual_seed(0)
    model = Adapting()
    plan = castplan.convert(model, [tokens() for _ in range(3)]).plan
    assert any(decision.rescaled for decision in plan.ops)
    return model, plan


@pytest.fixture(scope="module")
def cancelling():
    torch.manual_seed(0)
    model = Cancelling()
    return model, castplan.convert(model, noise(4, 16)).plan


def linear_dtypes(module):
    return [floats[-1].dtype for name, floats, _ in watch(module, torch.randn(4, 16)).calls if name == "addmm"]


def test_apply_gives_the_same_class_with_low_weights(cancelling):
    model, plan = cancelling
    served = castplan.apply(model, plan)
    assert type(served) is Cancelling
    assert {name: str(weight.dtype) for name, weight in served.named_parameters()} == {
        name: f"torch.{dtype}" for name, dtype in plan.weights.items()
    }
    assert error_of(served, model, torch.randn(9, 16)) < 1e-2
    assert linear_dtypes(model) == [FP32] * 3
    assert served.fragile.weight.data_ptr() != model.fragile.weight.data_ptr()
    with torch.autocast("cpu", torch.bfloat16):
        assert linear_dtypes(served) == [HALF, FP32, HALF]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(linear_dtypes, [served] * 16)) == [[HALF, FP32, HALF]] * 16


@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rescales_whatever_the_models_code_does_with_dtypes(adapting, inplace):
    model, plan = adapting
    given = copy.deepcopy(model)
    served = castplan.apply(given, plan, inplace=inplace)
    assert (served is given) == inplace
    assert served.head.weight is served.table.weight
    assert weight_bytes(served) < 0.54 * weight_bytes(model)
    with torch.inference_mode():
        assert error_of(served, model, tokens()) < 1e-2
    assert watch(served, tokens()).low_share() == 1
    for twin in (copy.deepcopy(served), pickle.loads(pickle.dumps(served))):
        assert torch.equal(twin(x := tokens()), served(x))


@pytest.mark.parametrize("saved", ["served", "fp32"])
@pytest.mark.parametrize("route", ["weights", "assign", "to_empty", "over"])
def test_apply_reloads(adapting, saved, route, tmp_path):
    model, plan = adapting
    served, file = castplan.apply(model, plan), tmp_path / "model.safetensors"
    save_model(served if saved == "served" else model, file)
    plan.save(tmp_path / "plan.json")
    with torch.device("cpu" if route == "over" else "meta"):
        blank = Adapting()
    again = castplan.apply(blank, tmp_path / "plan.json", weights=file if route == "weights" else None)
    if route == "assign":
        again.load_state_dict(load_file(file), assign=True, strict=False)
    elif route != "weights":
        load_model(again.to_empty(device="cpu"), file)
    assert torch.equal(again(x := tokens()), served(x))
    assert weight_bytes(again) <= weight_bytes(served)
    assert again.head.weight is again.table.weight


def test_a_served_state_dict_loads_into_the_plain_model(adapting):
    model, plan = adapting
    plain = Adapting()
    plain.load_state_dict(castplan.apply(model, plan).state_dict())
    assert error_of(plain, model, tokens()) < 1e-2


def with_packed_linears(plan):
    """Which kernel wins depends on the machine, so the plan is edited instead."""
    ops = (
        replace(
            op,
            dtype="float32",
            kernel="packed-float16" if op.key.name == "aten::linear" else op.kernel,
            scales=(1.0, 1.0),
        )
        for op in plan.ops
    )
    weights = dict.fromkeys(plan.weights, "float32")
    return replace(plan, policy=replace(plan.policy, target="native"), ops=tuple(ops), weights=weights)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs FBGEMM")
def test_packed_weights_follow_a_reload(adapting):
    model, plan = adapting
    served, other = castplan.apply(model, with_packed_linears(plan)), Adapting()
    assert watch(served, tokens()).count("linear_dynamic_fp16") == 3
    assert error_of(served, model, tokens()) < 1e-2
    served.load_state_dict(other.state_dict())
    assert error_of(served, other, tokens()) < 1e-2
    with castplan.autocast(model, with_packed_linears(plan)):
        assert watch(model, tokens()).dtypes("addmm", "mm") == {FP32}


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs oneDNN's bfloat16 kernels")
def test_prepacked_weights_compute_what_the_ordinary_kernels_do_and_follow_a_reload():
    def build():
        def forward(m, x):
            return torch.addmm(m.flipped.bias, m.plain(m.biased(x)), m.flipped.weight)

        layers = {"biased": nn.Linear(16, 24), "plain": nn.Linear(24, 8, bias=False), "flipped": nn.Linear(8, 8)}
        return Wrapped(forward, **layers)

    model, other, x = build(), build(), torch.randn(5, 16)
    plan = castplan.convert(model, x, dtype="bfloat16", tolerance=None).plan
    ops = tuple(replace(op, kernel="prepacked") for op in plan.ops)
    served = castplan.apply(model, replace(plan, policy=replace(plan.policy, target="native"), ops=ops))
    assert error_of(served, castplan.apply(model, plan), x) < 5e-3
    assert watch(served, x).count("_linear_pointwise") == 3
    assert served(x[:0]).shape == (0, 8)
    served.load_state_dict(other.state_dict())
    assert error_of(served, other, x) < 2e-2 < error_of(served, model, x)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Wrapped(lambda m, x: m.layer(x, torch.full((5, 5), -1e9).triu(1)), layer=layer)


def recurrent():
    return Wrapped(lambda m, x: m.layer(x)[0], layer=nn.LSTM(16, 8, batch_first=True))


def functional():
    parts = {"matrix": nn.Parameter(torch.randn(16, 16)), "position": nn.Parameter(torch.randn(9, 16))}
    layer = nn.Conv1d(5, 5, 3)
    return Wrapped(lambda m, x: m.layer((x + m.position[: x.shape[1]]) @ m.matrix.T), layer=layer, **parts)


@pytest.mark.parametrize("build", [encoder, recurrent, functional])
def test_layers_that_use_weights_in_other_ways(build):
    model, x = build(), torch.randn(3, 5, 16)
    plan = castplan.convert(model, noise(2, 5, 16)).plan
    served = watch(castplan.apply(model, plan), x)
    with castplan.autocast(model, plan):
        mastered = watch(model, x)
    for kernels in (served, mastered):
        assert kernels.dtypes("mm", "addmm", "bmm", "convolution", "mkldnn_rnn_layer") == {HALF}
        assert relative_error(model(x), kernels.outputs) < 1e-2


def test_two_ops_of_one_module_keep_their_own_dtypes():
    parts = {name: nn.Parameter(torch.randn(16, 16)) for name in ("low", "exact")}

    def forward(m, x):
        h = x @ m.low
        with torch.autocast("cpu", enabled=False):
            return h @ m.exact

    model = Wrapped(forward, **parts)
    plan = castplan.convert(model, noise(4, 16)).plan
    served = watch(castplan.apply(model, plan), torch.randn(4, 16))
    with castplan.autocast(model, plan):
        mastered = watch(model, torch.randn(4, 16))
    for kernels in (served, mastered):
        assert (kernels.dtypes_with(model.low), kernels.dtypes_with(model.exact)) == ({HALF}, {FP32})


def test_a_compiled_model_follows_the_plan(cancelling):
    model, plan = cancelling
    served, x = castplan.apply(model, plan), torch.randn(4, 16)
    torch.compiler.reset()
    assert torch.equal(torch.compile(served, backend="aot_eager")(x), served(x))
    compiled = torch.compile(model, backend="aot_eager")
    with castplan.autocast(compiled, plan):
        assert torch.equal(compiled(x), served(x))
    assert torch.equal(compiled(x), model(x))


def test_apply_refuses_bad_input_and_leaves_the_model(cancelling, tmp_path):
    model, plan = cancelling
    huge, served = copy.deepcopy(model), castplan.apply(model, plan)
    scaled(huge.last, 1e7)
    save_file({"first.weight": model.first.weight}, tmp_path / "part.safetensors")
    for message, call in {
        "another model": lambda: castplan.apply(Mlp(), plan, inplace=True),
        "last.weight reaches": lambda: castplan.apply(huge, plan, inplace=True),
        "already follows": lambda: castplan.apply(served, plan),
        "fragile.weight is already": lambda: castplan.apply(copy.deepcopy(model).half(), plan),
        'holds no "first.bias"': lambda: castplan.apply(huge, plan, inplace=True, weights=tmp_path),
        "Cannot read": lambda: castplan.apply(model, plan, weights=tmp_path / "none.safetensors"),
        "must be a castplan.Plan": lambda: castplan.apply(model, None),
        "cannot be cast": served.float,
    }.items():
        with pytest.raises(CastplanError, match=message):
            call()
    assert linear_dtypes(huge) == [FP32] * 3
    assert linear_dtypes(served) == [HALF, FP32, HALF]


def test_autocast_is_per_thread_and_ends_with_an_exception(cancelling):
    model, plan = cancelling
    checkpointing = dict(vars(torch.utils.checkpoint))

    def fail():
        with castplan.autocast(model, plan), ThreadPoolExecutor(1) as pool:
            assert linear_dtypes(model) == [HALF, FP32, HALF]
            assert pool.submit(linear_dtypes, model).result() == [FP32] * 3
            assert linear_dtypes(copy.deepcopy(model)) == [FP32] * 3
            model(torch.randn(4, 7))

    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(RuntimeError, match="shapes"):
            fail()
        assert linear_dtypes(model) == [torch.bfloat16] * 3
    assert linear_dtypes(model) == [FP32] * 3
    assert vars(torch.utils.checkpoint) == checkpointing


def test_autocast_nests(cancelling):
    model, plan = cancelling
    with castplan.autocast(model, plan):
        with castplan.autocast(model, castplan.convert(model, noise(4, 16), keep_fp32="first").plan):
            assert linear_dtypes(model) == [FP32, FP32, HALF]
        assert linear_dtypes(model) == [HALF, FP32, HALF]


def test_autocast_runs_a_rescaled_op_in_fp32(adapting):
    model, plan = adapting
    expected = model(x := tokens())
    with castplan.autocast(model, plan):
        kernels = watch(model, x)
    assert (kernels.dtypes_with(model.down.weight), kernels.dtypes_with(model.head.weight)) == ({FP32}, {HALF})
    assert relative_error(expected, kernels.outputs) < 1e-2


def test_autocast_refuses_another_model_and_low_weights(cancelling):
    model, plan = cancelling
    with pytest.raises(CastplanError, match="another model"), castplan.autocast(Mlp(), plan):
        pass
    with pytest.raises(CastplanError, match="master weights"), castplan.autocast(copy.deepcopy(model).half(), plan):
        pass
