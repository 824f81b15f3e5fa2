"""Pins and plans in training. Run as a script under torchrun, it is the distributed test's worker."""

import copy
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext

import onnx
import pytest
import torch
from models import Cancelling, noise
from oracle import Kernels, relative_error, watch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import castplan

FP32, HALF = torch.float32, torch.float16


class Unstable(nn.Module):
    """`hot` works in large units, and outgrows float16 as the model learns."""

    def __init__(self):
        super().__init__()
        self.first, self.hot, self.last = nn.Linear(8, 32), Amplified(), nn.Linear(32, 1)

    def forward(self, x):
        return self.last(self.hot(self.first(x).relu()))


class Amplified(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)

    def forward(self, x):
        return super().forward(x * 1e4) / 1e4


def trained(model, region):
    """Returns the last loss."""
    x, error = torch.randn(512, 9, generator=torch.Generator().manual_seed(1)).split([8, 1], dim=1)
    target = 40 * x[:, :1].abs() + error
    optimizer, scaler = torch.optim.Adam(model.parameters(), 5e-3), torch.amp.GradScaler("cpu", init_scale=256)
    for _ in range(200):
        optimizer.zero_grad()
        with region():
            loss = nn.functional.mse_loss(model(x).float(), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert {weight.dtype for weight in model.parameters()} == {FP32}
    return loss.item()


def test_an_unstable_layer_trains_with_a_pin_and_exports(tmp_path):
    def autocast():
        return torch.autocast("cpu", HALF)

    model = Unstable()
    expected = trained(copy.deepcopy(model), nullcontext)
    assert not trained(copy.deepcopy(model), autocast) < 10 * expected
    castplan.keep_fp32(model, "hot")
    assert trained(model, autocast) == pytest.approx(expected, rel=0.1)

    castplan.convert(model.eval(), noise(16, 8)).save(tmp_path / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    products = [types[node.output[0]] for node in graph.node if node.op_type in ("Gemm", "MatMul")]
    assert products == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]


def test_a_plan_trains_to_the_fp32_loss():
    model = Unstable()
    plan = castplan.convert(model, noise(16, 8), keep_fp32="hot").plan
    expected = trained(copy.deepcopy(model), nullcontext)
    assert trained(model.train(), lambda: castplan.autocast(model, plan)) == pytest.approx(expected, rel=0.1)
    with castplan.autocast(model, plan):
        kernels = watch(model, torch.randn(16, 8))
    assert (kernels.dtypes_with(model.first.weight), kernels.dtypes_with(model.hot.weight)) == ({HALF}, {FP32})


class Checkpointed(Cancelling):
    reentrant = None

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(16))

    def forward(self, x):
        def block(x):
            return super(Checkpointed, self).forward(x @ self.mix)

        return block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)


def gradients(model, region, x):
    model.zero_grad()
    with region():
        loss = model(x).float().square().mean()
    with Kernels() as kernels:
        loss.backward()
    assert kernels.dtypes("mm") == {HALF, FP32}
    return [weight.grad for weight in model.parameters()]


def regions(model):
    """A plan, and a pin under torch's autocast, for the same layers."""
    plan = castplan.convert(model, noise(4, 16), keep_fp32="fragile").plan
    return {"plan": lambda module: castplan.autocast(module, plan), "pin": lambda _: torch.autocast("cpu", HALF)}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["plan", "pin"])
def test_checkpointing_gives_the_same_gradients(way, reentrant):
    model, x = Checkpointed(), torch.randn(4, 16, requires_grad=True)
    region = regions(model)[way]
    if way == "pin":
        castplan.keep_fp32(model, "fragile")
    expected = gradients(model, lambda: region(model), x)
    model.reentrant = reentrant
    assert relative_error(expected, gradients(model, lambda: region(model), x)) == 0


@pytest.mark.slow
def test_ddp_and_fsdp2_in_two_processes():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees") == 8


def worker():
    warnings.simplefilter("ignore")
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    original, batches = Checkpointed(), noise(4, 16, count=2)
    for way, region in regions(original).items():
        for wrapper in (nn.parallel.DistributedDataParallel, sharded):
            model = copy.deepcopy(original)
            model.reentrant = False
            if way == "pin":
                castplan.keep_fp32(model, "fragile")
            compare_with_one_process(model, wrapper, region, batches)
            print(way, wrapper.__name__, "agrees", flush=True)
    distributed.destroy_process_group()


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in (model.first, model.fragile, model):
        fully_shard(module, mesh=mesh)
    return model


def compare_with_one_process(model, wrapper, region, batches):
    apart = [gradients(model, lambda: region(model), batch) for batch in batches]
    wrapped = wrapper(model)
    for _ in range(2):
        together = gradients(wrapped, lambda: region(wrapped), batches[distributed.get_rank()])
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in together]
    assert {each.dtype for each in (*whole, *model.parameters())} == {FP32}
    assert relative_error([(first + second) / 2 for first, second in zip(*apart, strict=True)], whole) < 1e-5


if __name__ == "__main__":
    worker()
