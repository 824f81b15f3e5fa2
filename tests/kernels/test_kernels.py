"""What every kernel must do, at each precision that this CPU has. A new kernel is tested by being there."""

import copy

import pytest
import torch
from oracle import relative_error

from castplan.core.precisions import KERNEL_PRECISIONS, PLAIN
from castplan.kernels.kernel import Epilogue
from castplan.kernels.registry import KERNELS, PreparedWeight

GEOMETRIES = {"linear": (), "convolution": ((1, 0), (2, 1), (1, 1), 1)}
ROUNDING = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
CASES = [
    pytest.param(kernel, precision, geometry, id=f"{kernel.name}, {precision.name}, {name}")
    for kernel in KERNELS.values()
    for precision in kernel.precisions
    for name, geometry in GEOMETRIES.items()
    if not precision.integers and kernel.supports(geometry, precision, torch.device("cpu"))
]


def test_plans_can_name_each_kernel_and_no_other():
    assert {*PLAIN, *KERNELS} == set(KERNEL_PRECISIONS)


@pytest.mark.parametrize(("kernel", "precision", "geometry"), CASES)
def test_a_kernel_gives_what_its_emulation_gives(kernel, precision, geometry):
    window, pixels = ((3, 3), (7, 5)) if geometry else ((), ())
    x, weight, bias = torch.randn(4, 24, *pixels), torch.randn(8, 24, *window), torch.randn(8)
    dtype = getattr(torch, precision.arithmetic)
    prepared = copy.deepcopy(PreparedWeight(kernel.name, weight.to(dtype), None, geometry))
    assert torch.equal(prepared.state_dict()["matrix"], weight.to(getattr(torch, precision.weights)))

    expected = kernel.emulate(x, weight, bias, geometry, precision)
    addend = torch.randn_like(expected)
    epilogues = {Epilogue(): expected, Epilogue(None, "gelu"): torch.nn.functional.gelu(expected)}
    epilogues |= {Epilogue(addend): expected + addend, Epilogue(addend, "relu"): (expected + addend).relu()}
    for name in ("silu", "hardswish", "hardsigmoid", "sigmoid", "tanh"):
        epilogues[Epilogue(None, name)] = getattr(torch.ops.aten, name)(expected)
    for epilogue, wanted in epilogues.items():
        if epilogue is next(iter(epilogues)) or kernel.fuses(geometry, epilogue):
            result = kernel.run(x.to(dtype), prepared.packed, bias.to(dtype), geometry, epilogue)
            assert result.dtype == getattr(torch, precision.result)
            assert relative_error(wanted, result) <= ROUNDING[precision.arithmetic]
