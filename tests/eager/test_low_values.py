"""Under `castplan.autocast`, values stay low between low ops, and the model's code cannot tell."""

import copy
import inspect
import pickle
from dataclasses import replace

import pytest
import torch
import transformers
from models import Mlp, Wrapped, noise
from oracle import Kernels, relative_error, watch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import castplan
from benchmarks.cases.training import saved_bytes
from castplan import CastplanError

pytestmark = pytest.mark.lengthy

FP32, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16


def around(middle, **parts):
    return Wrapped(lambda m, x: m.last(middle(m, m.first(x))), first=nn.Linear(8, 8), last=nn.Linear(8, 8), **parts)


@pytest.fixture(scope="module")
def plan():
    """It knows the two layers of `around`, and none of the code between them."""
    return castplan.convert(around(lambda m, h: h.relu()), noise(4, 8)).plan


def casts(kernels):
    return [(floats[0], result.dtype) for name, floats, result in kernels.calls if name == "_to_copy" and floats]


def test_values_stay_low_and_each_weight_is_cast_once(plan):
    model, x = around(lambda m, h: m.first(functional.dropout(functional.gelu(h)).t().t())), torch.randn(4, 8)
    with castplan.autocast(model, plan), Kernels() as kernels:
        outputs = [model(x), model(x)]
    assert kernels.dtypes("gelu", "addmm", "mul") == {HALF}
    assert sum(source is model.first.weight for source, _ in casts(kernels)) == 1
    assert [dtype for _, dtype in casts(kernels)].count(FP32) == 2
    assert {each.dtype for each in outputs} == {FP32}


@pytest.mark.parametrize("way", ["plan", "rules"])
@pytest.mark.parametrize("is_counted", [False, True])
def test_accumulating_and_stepping_inside_one_block(plan, way, is_counted):
    model, batches = around(lambda m, h: h.tanh()), noise(4, 8, count=4)
    twin = copy.deepcopy(model)

    def train(model):
        for number, batch in enumerate(batches):
            model(batch).float().square().mean().backward()
            for weight in model.parameters() if number % 2 else ():
                (weight.detach() if is_counted else weight.data).sub_(weight.grad)
                weight.grad = None

    with castplan.autocast(model, **({"plan": plan} if way == "plan" else {"dtype": HALF})):
        train(model)
    train(twin)
    assert 0 < relative_error(list(twin.parameters()), list(model.parameters())) < 5e-3


class NeedsFp32(torch.autograd.Function):
    @staticmethod
    def forward(context, x, matrix):
        context.save_for_backward(matrix)
        return torch.from_numpy(x.detach().numpy()) @ matrix

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.saved_tensors[0].T, None


@torch.jit.script
def scripted(x: torch.Tensor):
    return x @ torch.eye(8)


@castplan.contract(FP32)
def doubles_in_place(x):
    x.detach().numpy()[...] *= 1
    x.mul_(2)


def written_through_views(m, h):
    h.view(-1)[::2].mul_(2)
    h[:, 0] = torch.ones(4)
    h[torch.tensor([1])] = torch.zeros(1, 8)
    h.T.narrow(0, 4, 4).add_(torch.ones(4))
    return h


def in_the_authors_dtype(m, h):
    low = h.bfloat16().view(4, 8) * 2
    assert (low.dtype, h.dtype) == (BRAIN, FP32)
    return (low @ torch.eye(8, dtype=BRAIN)).float()


HIDDEN = torch.eye(4, 8, dtype=torch.bool)
CODE = {
    "a branch on the dtype": lambda m, h: h * 0 if h.dtype == HALF else h,
    "a mask from finfo": lambda m, h: h.masked_fill(HIDDEN, torch.finfo(h.dtype).min).softmax(-1),
    "a mask in place": lambda m, h: h.masked_fill_(HIDDEN, torch.finfo(h.dtype).min).softmax(-1),
    "a scalar tensor": lambda m, h: (h + torch.tensor(1e5)) - 1e5,
    "an epsilon": lambda m, h: (h.detach() * 0 + 1e-12) * 1e12 + h,
    "a large square": lambda m, h: (h * 1e3).pow(2) / 1e6,
    "a cast to its dtype": lambda m, h: torch.full((8,), 1e6).to(h.dtype).type_as(h) / 1e6 + h,
    "a tensor like it": lambda m, h: h.new_full((8,), 1e6) / 1e6 + torch.ones_like(h) * h,
    "mixed operands": lambda m, h: torch.lerp(h, torch.ones(4, 8), 0.5) + torch.cat([h[:2], torch.ones(2, 8)]),
    "an op with no rule": lambda m, h: torch.fft.rfft(h).abs().repeat(1, 2)[:, :8],
    "a view of the bits": lambda m, h: h.detach().view(torch.int32).view(FP32) + h,
    "an unplanned matmul": lambda m, h: h @ torch.eye(8),
    "an autograd Function": lambda m, h: NeedsFp32.apply(h, torch.eye(8)),
    "a TorchScript function": lambda m, h: scripted(h),
    "a contract that writes": lambda m, h: (doubles_in_place(h), h)[1],
    "a gradient in forward": lambda m, h: torch.autograd.grad(h.tanh().sum(), h, create_graph=True)[0],
    "writes through views": written_through_views,
    "the author's own low dtype": in_the_authors_dtype,
}


@pytest.mark.parametrize("code", CODE)
def test_code_behaves_as_in_fp32(plan, code):
    model, x = around(CODE[code]), torch.randn(4, 8)

    def results():
        output = model(x)
        return output, torch.autograd.grad(output.square().sum(), model.first.weight)

    expected = results()
    with castplan.autocast(model, plan), Kernels() as kernels:
        assert relative_error(expected, results()) < 2e-2
    assert kernels.dtypes_with(model.first.weight) == {HALF}


def test_hooks_see_fp32_and_a_raw_pointer_is_refused(plan):
    model, seen = around(lambda m, h: h), []
    model.first.register_forward_hook(lambda _, args, output: seen.append(output))
    model.last.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with castplan.autocast(model, plan):
        assert watch(model, torch.randn(4, 8)).dtypes("addmm") == {HALF}
    assert [each.dtype for each in seen] == [FP32, FP32]

    model = around(lambda m, h: h.data_ptr())
    with castplan.autocast(model, plan), pytest.raises(CastplanError, match="contract"):
        model(torch.randn(4, 8))


def test_light_ops_that_the_plan_holds_are_fp32():
    for middle in (lambda m, h: h * 6e4 * 4 / 3e4, lambda m, h: h.mul_(6e4).mul_(4).div_(3e4)):
        model, x = around(middle), torch.randn(4, 8)
        plan = castplan.convert(model, noise(4, 8), force_low="first").plan
        with castplan.autocast(model, plan):
            kernels = watch(model, x)
        assert relative_error(model(x), kernels.outputs) < 1e-2
        assert kernels.dtypes_with(model.first.weight) == {HALF}


def test_the_model_is_as_it_was_after_the_block(plan):
    model, x = around(lambda m, h: h), torch.randn(4, 8)
    before, signature = [set(vars(module)) for module in model.modules()], inspect.signature(model.forward)
    with castplan.autocast(model, plan):
        assert inspect.signature(model.forward) == signature
        twin = pickle.loads(pickle.dumps(model.first))
        assert watch(twin, x).dtypes("addmm") == {FP32}
    assert [set(vars(module)) for module in model.modules()] == before
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_with_no_plan_the_rules_pins_and_contracts_decide():
    @castplan.contract(FP32)
    def kernel(x):
        return x @ torch.eye(8)

    def middle(m, h):
        with torch.autocast("cpu", enabled=False):
            exact = h.float() @ torch.ones(8, 8)
        return m.kept(kernel(h)) + exact + (h * 1e3).pow(2).mean() / 1e6 + h.softmax(-1)

    model, x = around(middle, kept=nn.Linear(8, 8)), torch.randn(4, 8)
    castplan.keep_fp32(model, "kept")
    with castplan.autocast(model, dtype=HALF):
        kernels = watch(model, x)
    assert kernels.outputs.dtype == HALF
    assert (kernels.dtypes_with(model.first.weight), kernels.dtypes_with(model.kept.weight)) == ({HALF}, {FP32})
    assert kernels.dtypes("mm", "pow", "_softmax") == {FP32}
    assert relative_error(model(x), kernels.outputs) < 1e-2
    with torch.autocast("cpu", HALF):
        assert not model(x).isfinite().all()


def test_bad_arguments(plan):
    model = around(lambda m, h: h)
    for message, arguments in {
        "needs a plan, or dtype": {},
        "not torch.float32": {"dtype": FP32},
        "conflicts with the plan": {"plan": plan, "dtype": BRAIN},
    }.items():
        with pytest.raises(CastplanError, match=message), castplan.autocast(model, **arguments):
            pass
    with pytest.raises(CastplanError, match="takes the model first"), castplan.autocast("cpu", dtype=HALF):
        pass
    with pytest.raises(CastplanError, match="master weights"), castplan.autocast(Mlp().half(), dtype=HALF):
        pass


def small_model(name):
    tokens = torch.randint(50, (2, 9))
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
        return transformers.ResNetForImageClassification(config), batch
    if name == "bert":
        config = transformers.DistilBertConfig(vocab_size=50, dim=32, n_layers=2, n_heads=2, hidden_dim=64)
        batch = {"input_ids": tokens, "labels": torch.tensor([0, 1])}
        return transformers.DistilBertForSequenceClassification(config), batch
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model, {"input_ids": tokens, "labels": tokens.clone()}


@pytest.mark.parametrize("name", ["gpt", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bert", "resnet"))])
def test_it_saves_no_more_than_torchs_autocast_and_compiles_as_one_graph(name):
    model, batch = small_model(name)
    plan = castplan.convert(model.eval(), batch, dtype=BRAIN, tolerance=None).plan
    regions = (lambda: castplan.autocast(model, plan), lambda: castplan.autocast(model, dtype=BRAIN))
    stock = saved_bytes(model.train(), batch, lambda: torch.autocast("cpu", BRAIN))
    for region in regions:
        assert saved_bytes(model, batch, region) <= stock * (0.97 if name == "bert" else 1)

    is_checkpointed = name == "gpt" and torch.__version__ >= "2.13"  # Older compilers break the graph there.
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    for region in regions:
        torch.compiler.reset()
        graphs = []
        counter = CompileCounterWithBackend(lambda graph, _, graphs=graphs: graphs.append(graph) or graph)
        compiled, losses = torch.compile(model, backend=counter, fullgraph=True), []
        for each in (model, compiled, compiled):
            torch.manual_seed(0)
            with region():
                losses.append(each(**batch).loss)
            losses[-1].backward()
        assert counter.frame_count == 1
        parts = [each for each in graphs[0].modules() if isinstance(each, torch.fx.GraphModule)]
        assert len(parts) == (3 if is_checkpointed else 1)
        assert all("bfloat16" in each.code for each in parts)
        assert relative_error(losses[0], losses[2]) < 1e-2


def test_compiled_code_runs_each_op_as_eager_code_does_and_reads_fp32():
    def forward(m, x):
        h = m.norm(m.conv(x))
        h += m.other(x)
        first, second = h.relu().chunk(2, 1)
        assert h.dtype == first.dtype == FP32
        return (first.tanh() * second).exp().sum(-1), h

    model = Wrapped(forward, conv=nn.Conv2d(4, 8, 1), other=nn.Conv2d(4, 8, 1), norm=nn.BatchNorm2d(8)).eval()
    x = torch.randn(2, 4, 6, 6)
    plan, graphs = castplan.convert(model, x, dtype=BRAIN, tolerance=None).plan, []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda *both: graphs.append(both) or both[0], fullgraph=True)
    with castplan.autocast(model, plan):
        expected, found = model(x), compiled(x)
    assert torch.equal(expected[0], found[0])
    assert found[1].dtype == FP32
    with Kernels() as kernels:
        graphs[0][0](*graphs[0][1])
    assert (kernels.dtypes("relu"), kernels.dtypes("tanh"), kernels.dtypes("exp")) == ({BRAIN}, {BRAIN}, {FP32})


def hooked(h):
    h.register_hook(lambda gradient: gradient * 4)


CHANGES = {
    "through a view": lambda h: h[:, :4].mul_(2),
    "through data": lambda h: h.data.mul_(2),
    "by index": lambda h: h.__setitem__((slice(None), 0), 4),
    "by a flag": lambda h: functional.leaky_relu(h, 0.5, True),
    "with an older view": lambda h: (lambda view: (h.add_(1), view.mul_(2)))(h.view(-1)),
    "twice": lambda h: (h.add_(1), h.mul_(2)),
    "by a hook": hooked,
}


@pytest.mark.parametrize("change", CHANGES)
def test_compiled_code_sees_each_change_to_a_low_tensor(change):
    def middle(m, h):
        CHANGES[change](h)
        return h.tanh()

    model, x = around(middle).eval(), torch.randn(4, 8)
    plan = castplan.convert(around(lambda m, h: h.tanh()).eval(), x, dtype=HALF, tolerance=None).plan
    torch.compiler.reset()
    results = [model(x)]
    with castplan.autocast(model, plan):
        results.append(torch.compile(model, backend="aot_eager")(x))
    assert 0 < relative_error(*results) < 5e-3
    assert relative_error(*(torch.autograd.grad(each.sum(), model.first.weight) for each in results)) < 1e-2


@pytest.mark.parametrize("trains", [True, False])
def test_code_that_is_compiled_after_a_graph_break_is_not_cast_again(trains):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    layer = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 4, 1))
    model, x = Wrapped(forward, layers=nn.ModuleList([layer])).eval(), torch.randn(2, 4, 6, 6)
    plan, expected = castplan.convert(model, x, dtype=BRAIN, tolerance=None).plan, model(x)
    torch.compiler.reset()
    offloading = torch.autograd.graph.saved_tensors_hooks(lambda each: each.to(each.dtype, copy=True), lambda x: x)
    with torch.set_grad_enabled(trains), offloading, castplan.autocast(model, plan):
        result = torch.compile(model)(x)
    assert 1e-4 < relative_error(expected, result) < 2e-2
    if trains:
        gradients = [torch.autograd.grad(each.square().sum(), layer[0].weight) for each in (expected, result)]
        assert relative_error(*gradients) < 3e-2


def test_layers_that_are_compiled_one_by_one_keep_their_own_precision():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))).eval()
    plan, x = castplan.convert(model, noise(4, 8), keep_fp32="1").plan, torch.randn(4, 8)
    torch.compiler.reset()
    seen = []

    def backend(graph, _):
        return lambda *args: (seen.append("float16" in graph.code), graph(*args))[1]

    for layer in model:
        layer.compile(backend=backend, fullgraph=True)
    with castplan.autocast(model, plan):
        assert model(x).dtype == FP32
    assert seen == [True, False, True]


@pytest.mark.parametrize("base", [HALF, BRAIN])
@pytest.mark.parametrize("way", ["plan", "rules"])
def test_a_frozen_low_base_trains_fp32_adapters(base, way):
    peft = pytest.importorskip("peft")
    model, batch = small_model("bert")
    model = model.eval().to(base)
    plan = castplan.convert(model, batch, dtype=HALF).plan
    config = peft.LoraConfig(target_modules=["q_lin", "lin1"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    wide = copy.deepcopy(model).float()
    wide(**batch).loss.backward()
    with castplan.autocast(model, **({"plan": plan} if way == "plan" else {"dtype": HALF})), Kernels() as kernels:
        loss = model(**batch).loss
    (loss * 1024).backward()
    gradients = [[each.grad for each in one.parameters() if each.requires_grad] for one in (wide, model)]
    assert {each.dtype for each in gradients[1]} == {FP32}
    assert relative_error(gradients[0], [each / 1024 for each in gradients[1]]) < (5e-2 if way == "plan" else 0.1)
    assert kernels.dtypes("addmm") == {HALF}


def test_attach_holds_until_it_is_removed(plan):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    plan = castplan.convert(model, noise(4, 8), keep_fp32="2").plan
    handle = castplan.attach(model, plan)

    def dtypes(model):
        return [floats[0].dtype for name, floats, _ in watch(model, x).calls if name == "addmm"]

    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with torch.autocast("cpu", BRAIN):
            assert dtypes(each) == [HALF, FP32]
    none_low = replace(plan, ops=tuple(replace(op, dtype="float32") for op in plan.ops))
    with castplan.autocast(model, none_low):
        assert dtypes(model) == [FP32, FP32]
    assert dtypes(model) == [HALF, FP32]
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    with pytest.raises(CastplanError, match="attached to this model already"):
        castplan.attach(model, plan)
    handle.remove()
    assert dtypes(model) == [FP32, FP32]
    assert "forward" not in vars(model)


@pytest.mark.parametrize("way", ["plan", "rules"])
@pytest.mark.parametrize("divided", [lambda h: 100 / h, lambda h: torch.div(h * 0 + 100, other=h)])
def test_every_spelling_of_a_division_by_a_tensor_is_fp32(plan, way, divided):
    model, x = around(lambda m, h: divided(h.relu() + 1e-3) / 1e3), torch.randn(4, 8)
    with castplan.autocast(model, plan) if way == "plan" else castplan.autocast(model, dtype=HALF):
        output = model(x)
    assert relative_error(model(x), output.float()) < 1e-2
