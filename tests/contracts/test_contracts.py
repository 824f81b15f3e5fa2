"""Contracts on Python functions and operators, and what authors wrote without castplan."""

import copy
import dataclasses
import itertools
from collections import namedtuple

import pytest
import torch
from models import Wrapped, noise
from oracle import Kernels, error_of, relative_error, watch
from torch import nn

import castplan
from castplan import CastplanError, contract, op_contract

FP32, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
_numbers = itertools.count()


def new_operator(function, schema, fake=True, **options):
    """Each has a name of its own, since a contract is for good."""
    name = f"op{next(_numbers)}"
    options.setdefault("mutates_args", ())
    definition = torch.library.custom_op(f"contract_tests::{name}", function, schema=schema, **options)
    if fake:
        definition.register_fake(function)
    return definition, name


def around(function, **parts):
    layers = {name: nn.Linear(8, 8) for name in ("before", "inner", "after")}
    return Wrapped(lambda m, x: m.after(function(m, m.before(x))), **layers, **parts)


def ones(*dtypes):
    return [torch.ones(2, dtype=dtype) for dtype in dtypes]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("terms", "given", "expected"),
    [
        ("any", (HALF, FP32), (HALF, FP32)),
        ("match", (HALF, FP32), (FP32, FP32)),
        ("match", (HALF, HALF), (HALF, HALF)),
        ("match", (HALF, BFLOAT), (FP32, FP32)),
        (FP32, (HALF, torch.int64), (FP32, torch.int64)),
        (HALF, (FP32, torch.bool), (HALF, torch.bool)),
        (torch.float64, (HALF, torch.complex64), (torch.float64, torch.complex128)),
        (torch.complex64, (HALF, torch.complex128), (torch.complex64, torch.complex64)),
        ({"a": "match", "b": FP32}, (HALF, HALF), (HALF, FP32)),
        ({"b": FP32}, (HALF, BFLOAT), (HALF, FP32)),
    ],
)
def test_each_kind_on_functions_and_operators(terms, given, expected, autocast):
    seen = []

    def kernel(a, b):
        seen.append((a.dtype, b.dtype, torch.is_autocast_enabled("cpu")))
        return a.clone()

    default, named = ((), terms) if isinstance(terms, dict) else ((terms,), {})
    operator, _ = new_operator(kernel, "(Tensor a, Tensor b) -> Tensor")
    op_contract(operator, *default, **named)
    a, b = ones(*given)
    with torch.autocast("cpu", enabled=autocast):
        contract(*default, **named)(kernel)(a, b=b)
        operator(a, b)
        with torch.inference_mode():
            operator(a.clone(), b.clone())
        assert torch.is_autocast_enabled("cpu") == autocast
    assert seen == [(*expected, False)] * 3


def test_casts_through_containers_and_leaves_the_callers_alone():
    @dataclasses.dataclass(frozen=True)
    class State:
        value: torch.Tensor

    x, index = ones(HALF, torch.int64)
    given = {"pair": namedtuple("Pair", "x index")(x, index), "states": [State(x)]}
    tree, rest, more = contract(FP32)(lambda tree, *rest, **more: (tree, rest, more))(given, x, last=(x,))
    assert {tree["pair"].x.dtype, tree["states"][0].value.dtype, rest[0].dtype, more["last"][0].dtype} == {FP32}
    assert tree["pair"].index is index
    assert given["states"][0].value is x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_cast_argument_is_not_lost(mode):
    def bump(state):
        state.add_(1)

    operator, _ = new_operator(bump, "(Tensor(a!) state) -> ()", mutates_args=["state"])
    op_contract(operator, FP32)
    with mode():
        (state,) = ones(HALF)
        contract(FP32)(bump)(state)
        operator(state)
    assert state.tolist() == [3, 3]


@pytest.mark.parametrize("place", ["class", "forward", "setup_context", "operator", "function"])
def test_backward_is_fp32_and_gradients_take_each_inputs_dtype(place):
    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient @ b.T, a.T @ gradient

    def forward(ctx, a, b):
        save(ctx, (a, b), None)
        return a @ b

    methods = {"forward": contract(FP32)(forward) if place == "forward" else forward, "backward": backward}
    if place == "setup_context":
        methods |= {"forward": lambda a, b: a @ b, "setup_context": save}
    product = type("Product", (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})
    if place == "operator":
        product, _ = new_operator(lambda a, b: a @ b, "(Tensor a, Tensor b) -> Tensor")
        product.register_autograd(backward, setup_context=save)
        op_contract(product, FP32)
    elif place == "function":
        product = contract(FP32)(lambda a, b: a @ b)
    else:
        product = (product if place == "forward" else contract(a=FP32, b=FP32)(product)).apply

    a, b = torch.randn(3, 3, dtype=HALF, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    with torch.autocast("cpu", HALF), Kernels() as kernels:
        product(a, b).sum().backward()
    assert kernels.dtypes("mm") == {FP32}
    assert (a.grad.dtype, b.grad.dtype) == (HALF, FP32)
    assert torch.allclose(b.grad, a.float().T @ torch.ones(3, 3))


def test_compile_keeps_the_contract_of_an_autograd_function():
    @contract(FP32)
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    x = torch.tensor(300.0, dtype=HALF, requires_grad=True)
    square = torch.compile(lambda x: Square.apply(x), backend="aot_eager")(x)
    square.backward()
    assert (square.item(), x.grad.item(), x.grad.dtype) == (90000, 600, HALF)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    @contract(FP32)
    def forward(self, x):
        return self.layer(x)


def test_a_forward_gets_fp32_weights_in_a_half_model():
    model = copy.deepcopy(Projection()).half()
    with Kernels() as kernels:
        model(torch.randn(2, 8).half()).sum().backward()
    assert kernels.dtypes("addmm", "mm") == {FP32}
    assert model.layer.weight.dtype == model.layer.weight.grad.dtype == HALF


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compile_keeps_a_contract_and_script_refuses():
    product = contract(FP32)(lambda a: a @ a.T)
    model, x = nn.Sequential(nn.Linear(8, 8), Projection()), torch.randn(3, 8)
    with torch.autocast("cpu", HALF):
        compiled = torch.compile(lambda x: product(model(x).half()), backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x), product(model(x).half()))
    with pytest.raises(CastplanError, match="cannot keep the contract"):
        torch.jit.script(product)
    with pytest.raises(CastplanError, match="cannot keep the contract"):
        torch.jit.script(model)


def test_bad_declarations():
    def kernel(x, state):
        return x + state

    operator, name = new_operator(kernel, "(Tensor x, Tensor state) -> Tensor")
    for message, declare in {
        'Did you mean "state"': lambda: contract(stat=FP32)(kernel),
        "not an argument of contract_tests": lambda: op_contract(operator, HALF, y=FP32),
        f'Did you mean "contract_tests::{name}"': lambda: op_contract(f"contract_test::{name}", FP32),
        "disagrees": lambda: contract(FP32)(contract("match")(kernel)),
        "floating-point or complex": lambda: contract(torch.int32),
        "with the parentheses": lambda: contract(kernel),
        "needs a dtype": contract,
        "must be a function": lambda: op_contract(operator, HALF, reference="kernel"),
        "Use castplan.op_contract": lambda: contract(FP32)(operator),
        "built into torch": lambda: op_contract("aten::mm", FP32),
    }.items():
        with pytest.raises(CastplanError, match=message):
            declare()
    op_contract(operator, FP32)
    op_contract(operator, x=FP32, state=FP32)
    with pytest.raises(CastplanError, match="disagrees"):
        op_contract(operator, "any")
    assert operator(*ones(HALF, HALF)).dtype == FP32


@pytest.mark.parametrize("on", ["operator", "function"])
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"x": "any", "state": "any"}, [HALF, HALF]),
        ({"x": "match", "state": FP32}, [HALF, FP32]),
        ({"x": "match"}, [HALF, FP32]),
        ({"x": FP32, "state": FP32}, [FP32, FP32]),
        ({"x": HALF, "state": torch.float64}, [HALF, torch.float64]),
    ],
)
@pytest.mark.lengthy
def test_convert_obeys_a_contract(on, terms, expected):
    operator, name = new_operator(lambda x, state: x * state, "(Tensor x, Tensor state) -> Tensor")
    kernel = contract(**terms)(lambda x, state: operator(x, state)) if on == "function" else operator
    if on == "operator":
        op_contract(operator, **terms)
    model = around(lambda m, h: kernel(h, m.state).to(h.dtype), state=torch.rand(8))
    module = castplan.convert(model, noise(4, 8)).module
    kernels = watch(module, x := torch.randn(5, 8))
    assert [[each.dtype for each in floats] for called, floats, _ in kernels.calls if called == name] == [expected]
    assert kernels.dtypes("addmm") == {HALF}
    assert error_of(module, model, x) < 1e-2


def test_convert_keeps_the_body_of_an_fp32_contract_even_under_force_low():
    model = around(lambda m, h: m.projection(h), projection=Projection())
    kernels = watch(castplan.convert(model, noise(4, 8), force_low="*").module, torch.randn(4, 8))
    assert kernels.dtypes_with(model.projection.layer.weight) == {FP32}
    assert kernels.dtypes_with(model.after.weight) == {HALF}


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().cumsum(-1))


@pytest.mark.parametrize("on", ["operator", "function"])
@pytest.mark.lengthy
def test_a_reference_stands_in_and_is_checked(on, tmp_path):
    def model_with(reference):
        if on == "function":
            kernel = contract(FP32, reference=reference)(through_numpy)
        else:
            kernel, _ = new_operator(through_numpy, "(Tensor x) -> Tensor", fake=False)
            op_contract(kernel, FP32, reference=reference)
        return around(lambda m, h: kernel(h))

    model, x = model_with(lambda x: x.cumsum(-1)), torch.randn(5, 8)
    castplan.convert(model, noise(4, 8)).save(tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert "contract_tests" not in str(program.graph)
    assert error_of(program.module(), model, x) < 1e-2
    with pytest.raises(CastplanError, match=r"reference of .* disagrees with the kernel"):
        castplan.convert(model_with(lambda x: x.cumsum(0)), noise(4, 8))


@pytest.mark.parametrize("reference", [lambda x: x.cumsum(-1), lambda self, x: x.cumsum(-1)])
def test_a_methods_reference_may_take_self(reference):
    class Scan(nn.Module):
        @contract(FP32, reference=reference)
        def forward(self, x):
            return through_numpy(x)

    model = around(lambda m, h: m.scan(h), scan=Scan())
    assert error_of(castplan.convert(model, noise(4, 8)).module, model, torch.randn(5, 8)) < 1e-2


def test_the_reference_runs_where_the_kernel_cannot():
    operator, _ = new_operator(torch.tanh, "(Tensor x) -> Tensor", fake=False, device_types="cuda")
    op_contract(operator, "any", reference=torch.tanh)
    model = around(lambda m, h: operator(h))
    with pytest.warns(UserWarning, match="does not run on cpu"):
        model(x := torch.randn(5, 8)).sum().backward()
    assert model.before.weight.grad.any()
    assert error_of(castplan.convert(model, noise(4, 8)).module, model, x) < 1e-2


def test_a_kernel_that_has_worked_keeps_its_errors():
    kernel = contract(FP32, reference=lambda x: x.flatten())(lambda x: x.view(-1))
    kernel(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="view size"):
        kernel(torch.ones(2, 3).T)


def saved_and_loaded(model, tmp_path):
    castplan.convert(model, noise(4, 8)).save(tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert "autocast" not in str(program.graph)
    return watch(program.module(), torch.randn(4, 8))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_custom_fwd_is_honoured(device):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device, cast_inputs=FP32)
        def forward(ctx, x, weight):
            return x @ weight.T

    model = around(lambda m, h: Product.apply(h, m.inner.weight))
    kernels = watch(castplan.convert(model, noise(4, 8)).module, torch.randn(4, 8))
    assert (kernels.dtypes("mm"), kernels.dtypes("addmm")) == ({FP32}, {HALF})


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_enabled_region_inside_a_disabled_one(device, tmp_path):
    def regions(m, h):
        with torch.autocast(device, enabled=False):
            h = m.first(h)
            with torch.autocast(device, HALF):
                h = m.inner(h).relu()
            return m.last(h.to(FP32))

    model = around(regions, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    kernels = saved_and_loaded(model, tmp_path)
    dtypes = [floats[-1].dtype for name, floats, _ in kernels.calls if name == "addmm"]
    assert dtypes == [HALF, FP32, HALF, FP32, HALF]


def test_an_enabled_region_keeps_its_own_dtype():
    def region(m, h):
        with torch.autocast("cpu", BFLOAT):
            h = torch.einsum("ij,kj->ik", m.inner(h), m.inner.weight).softmax(-1)
        return h.float()

    model, x = around(region), torch.randn(4, 8)
    kernels = watch(castplan.convert(model, noise(4, 8)).module, x)
    assert kernels.dtypes_with(model.inner.weight) == kernels.dtypes("bmm") == {BFLOAT}
    assert relative_error(model(x), kernels.outputs) < 1e-2


@pytest.mark.parametrize("way", ["pointer", "compiled"])
def test_a_write_that_counts_no_version_is_copied_back(way):
    @castplan.contract(torch.float32)
    def accumulate(total, x):
        if way == "pointer":
            total.numpy()[...] += x.numpy()
        else:
            total[:].add_(x)
        return x * 2

    torch.compiler.reset()
    run = accumulate if way == "pointer" else torch.compile(accumulate, backend="aot_eager", fullgraph=True)
    total, x = torch.zeros(4, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
    for _ in range(20):
        run(total, x)
    assert (total.tolist(), x.tolist()) == ([20] * 4, [1] * 4)
