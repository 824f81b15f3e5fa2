"""ONNX Runtime sums in float16 on ARM CPUs, and `target="onnxruntime"` plans for that when it is given one.

To compare with its real AArch64 build too, set ARM_PYTHON to the command that runs a Python which has it, such
as `qemu-aarch64 -cpu neoverse-n1 -L ROOT python`, where ROOT/proc/cpuinfo describes an ARM CPU.
"""

import os
import shlex
import subprocess

import numpy
import pytest
import torch
from models import Wrapped
from oracle import relative_error
from torch import nn

import castplan
from castplan.ops.half_sums import HalfSums

pytestmark = pytest.mark.lengthy

RUN = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
feeds = {each.name: numpy.load(f"{number}.npy") for number, each in enumerate(session.get_inputs())}
numpy.savez("outputs.npz", *session.run(None, feeds))
"""


@pytest.fixture(scope="module")
def case():
    """Positive terms: a float16 sum stops growing long before the 4,096th."""
    torch.manual_seed(0)
    layers = {"long": nn.Linear(4096, 16), "wide": nn.Conv2d(4096, 8, 1), "short": nn.Linear(32, 16)}
    for layer in layers.values():
        layer.weight.data.uniform_(0, 1)
    model = Wrapped(lambda m, x, image, z: (m.long(x), m.wide(image), m.short(z)), **layers)
    inputs = torch.rand(2, 3, 4096), torch.rand(1, 4096, 2, 2), torch.rand(2, 3, 32)
    return model, inputs, castplan.convert(model, inputs, target="onnxruntime", cpu="graviton2")


def test_long_sums_keep_fp32_arithmetic_and_low_weights(case):
    model, inputs, result = case
    precisions = {op.key.module: op.precision.name for op in result.plan.ops}
    assert precisions == {"long": "float16 weights", "wide": "float16 weights", "short": "float16"}
    generic = castplan.convert(model, inputs)
    with torch.no_grad(), HalfSums():
        assert relative_error(model(*inputs), result.module(*inputs)) < 1e-2
        assert relative_error(model(*inputs), generic.module(*inputs)) > 5e-2


def test_the_emulation_computes_each_kind_of_op():
    image, filters, heads = torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2), torch.randn(1, 2, 5, 8)
    for function, operands in (
        (lambda x, w: nn.functional.conv2d(x, w, w[:, 0, 0, 0], 2, 1, groups=2), (image, filters)),
        (lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True), (heads,)),
        (lambda x: torch.baddbmm(x[0, :, :, :5], x[0], x[0].mT, alpha=0.5, beta=2), (heads,)),
    ):
        with HalfSums():
            assert relative_error(function(*operands), function(*(each.half() for each in operands))) < 3e-3


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="needs ONNX Runtime's AArch64 build; see docs/arm.md")
def test_the_real_build_agrees(case, tmp_path):
    model, inputs, planned = case
    for number, tensor in enumerate(inputs):
        numpy.save(tmp_path / f"{number}.npy", tensor.numpy())
    errors = []
    for result in (castplan.convert(model, inputs), planned):
        result.save(tmp_path / "m.onnx")
        subprocess.run([*shlex.split(os.environ["ARM_PYTHON"]), "-c", RUN], cwd=tmp_path, check=True)
        real = [torch.from_numpy(each) for each in numpy.load(tmp_path / "outputs.npz").values()]
        with torch.no_grad(), HalfSums():
            assert relative_error(real, result.module(*inputs)) < 2e-3
        errors.append(relative_error(model(*inputs), real))
    assert errors[1] < 1e-2 < errors[0]
