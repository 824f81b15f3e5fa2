"""Nothing rounds the FP32 ops of a pin or a plan unnoticed: not a cast, not FSDP, and not a switch of torch's."""

import copy

import pytest
import torch
from models import Cancelling, Wrapped, noise
from oracle import relative_error, watch
from torch import distributed, nn
from torch.distributed import fsdp

import castplan
from castplan import CastplanError

FP32, BRAIN = torch.float32, torch.bfloat16


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    model = Cancelling().eval()
    return model, castplan.convert(model, noise(4, 16), dtype=BRAIN, tolerance=None, keep_fp32="fragile").plan


@pytest.fixture
def shard():
    """Shards a module over one process, by FSDP's first version or its second."""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)

    def sharded(module, version, **policy):
        if version == 1:
            policy = fsdp.MixedPrecision(**policy)
            return fsdp.FullyShardedDataParallel(module, mixed_precision=policy, device_id=torch.device("cpu"))
        mesh = distributed.init_device_mesh("cpu", (1,))
        return fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(**policy))

    yield sharded
    distributed.destroy_process_group()


def test_a_model_that_follows_a_plan_cannot_be_cast(measured):
    model, plan, x = copy.deepcopy(measured[0]), measured[1], torch.randn(4, 16)
    handle = castplan.attach(model, plan)
    for cast in (model.half, model.fragile.bfloat16, nn.Sequential(model).half, copy.deepcopy(model).half):
        with pytest.raises(CastplanError, match="cannot be cast"):
            cast()
    assert {weight.dtype for weight in model.to("cpu").float().parameters()} == {FP32}
    handle.remove()
    with castplan.autocast(model, plan), pytest.raises(CastplanError, match="needs it in FP32"):
        model.bfloat16()(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("way", ["pinned", "attached"])
def test_fsdp_works_unless_its_policy_rounds_the_weights(measured, shard, way, version):
    (model, plan), x = measured, torch.randn(4, 16)
    plain, mixed = copy.deepcopy(model), copy.deepcopy(model)
    for twin in (plain, mixed):
        castplan.keep_fp32(twin, "fragile") if way == "pinned" else castplan.attach(twin, plan)
    assert relative_error(model(x), shard(plain, version)(x)) < 2e-2
    with pytest.raises(CastplanError, match="param_dtype"):
        shard(mixed, version, param_dtype=BRAIN)(x)


def test_fsdp_around_a_block_a_served_model_and_a_layer_sharded_by_itself(measured, shard):
    (model, plan), x = measured, torch.randn(4, 16)
    mixed = shard(copy.deepcopy(model), 2, param_dtype=BRAIN)
    with castplan.autocast(mixed, plan), pytest.raises(CastplanError, match="param_dtype"):
        mixed(x)
    with pytest.raises(CastplanError, match="FSDP"):
        shard(castplan.apply(model, plan), 2, param_dtype=BRAIN)(x)

    pinned = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    castplan.keep_fp32(pinned, "1")
    shard(pinned[1], 2, output_dtype=BRAIN)
    calls = watch(shard(pinned, 2, param_dtype=BRAIN), x).calls
    assert [result.dtype for name, _, result in calls if name == "addmm"] == [BRAIN, FP32, BRAIN]


def test_a_pinned_weight_keeps_its_digits_when_it_is_tied():
    model = Wrapped(
        lambda m, ids: m.head(m.body(m.table(ids))),
        table=nn.Embedding(9, 8),
        body=nn.Linear(8, 8),
        head=nn.Linear(8, 9, bias=False),
    )
    model.head.weight, ids = model.table.weight, torch.tensor([8, 0, 3])
    expected, weight = model(ids), model.head.weight.detach().clone()
    castplan.keep_fp32(model, "head")
    kernels = watch(model.half(), ids)
    assert model.head.weight is model.table.weight
    assert torch.equal(model.head.weight, weight)
    assert (kernels.dtypes_with(weight), kernels.dtypes("addmm")) == ({FP32}, {torch.float16})
    assert relative_error(expected, kernels.outputs) < 1e-2


def test_a_pinned_layer_refuses_a_cast_of_its_part_and_takes_a_low_checkpoint():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8))), torch.randn(4, 8)
    castplan.keep_fp32(model, "0")
    loaded = copy.deepcopy(model)
    model[0][0].half()
    with pytest.raises(CastplanError, match="have been rounded"):
        model(x)
    loaded.load_state_dict(model.state_dict(), assign=True)
    assert watch(loaded, x.half()).dtypes("addmm") == {FP32}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_pin_holds_inside_autocast(tmp_path):
    model, x = Cancelling().eval(), torch.randn(4, 16)
    castplan.keep_fp32(model, "fragile")
    torch.jit.trace(model, x).save(tmp_path / "traced.pt")
    for traced in (torch.jit.load(tmp_path / "traced.pt"), torch.jit.freeze(torch.jit.trace(model, x))):
        with torch.no_grad():
            assert torch.equal(traced(x), model(x))
            with torch.autocast("cpu", BRAIN):
                assert max(relative_error(model(x), traced(x)) for _ in range(3)) < 2e-2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("way", ["module", "served"])
def test_a_result_runs_in_true_fp32_and_puts_the_switches_back(measured, way, compiles):
    (model, plan), x, seen = measured, torch.randn(4, 16), set()
    result = castplan.apply(model, plan) if way == "served" else castplan.convert(model, x, plan=plan).module

    class Switches(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.addmm.default:
                seen.add(torch.backends.mkldnn.matmul.fp32_precision)
            return function(*args, **(kwargs or {}))

    def watched(function, *_):
        def run(*args):
            with Switches():
                return function(*args)

        return run

    torch.compiler.reset()
    torch.set_float32_matmul_precision("medium")
    try:
        (torch.compile(result, backend=watched) if compiles else watched(result))(x)
        assert (seen, torch.backends.mkldnn.matmul.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        torch.set_float32_matmul_precision("highest")
