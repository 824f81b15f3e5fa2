"""A plan on weights that it was not measured on is checked on the first call, in serving and in training."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from language_models import language_model, prompts_for
from models import Wrapped, noise
from oracle import error_of, relative_error, watch
from safetensors.torch import save_model
from torch import nn

import castplan
from castplan import CastplanError, ToleranceError

REFUSAL = "not the weights that the plan was measured on"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 8)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.eval()

    def forward(self, x):
        self.calls += 1
        return self.last(self.first(x.round().repeat(1, 2)))


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    model = Counting()
    return model, castplan.convert(model, noise(8, 8)).plan


def tuned(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


def spoiled(model):
    """The halves of a row cancel, and only digits that float16 lacks are left. No value is out of its range."""
    model = copy.deepcopy(model)
    model.first.weight.data += torch.tensor([4096.0, -4096.0]).repeat_interleave(8)
    return model


def by_file(other, plan, folder):
    save_model(other, folder / "weights.safetensors")
    with torch.device("meta"):
        blank = Counting()
    served = castplan.apply(blank, plan, weights=folder / "weights.safetensors")
    (folder / "weights.safetensors").unlink()
    return served


def after_a_call(change):
    def route(model, other, plan, folder):
        served = castplan.apply(model, plan)
        served(torch.randn(4, 8))
        change(served, other)
        return served

    return route


ROUTES = {
    "copy": lambda model, other, plan, folder: castplan.apply(other, plan),
    "inplace": lambda model, other, plan, folder: castplan.apply(copy.deepcopy(other), plan, inplace=True),
    "file": lambda model, other, plan, folder: by_file(other, plan, folder),
    "pickle": lambda model, other, plan, folder: pickle.loads(pickle.dumps(castplan.apply(other, plan))),
    "deepcopy": lambda model, other, plan, folder: copy.deepcopy(castplan.apply(other, plan)),
    "load": after_a_call(lambda served, other: served.load_state_dict(other.state_dict())),
    "assign": after_a_call(
        lambda served, other: served.load_state_dict(copy.deepcopy(other).state_dict(), assign=True)
    ),
    "parts": after_a_call(
        lambda served, other: [
            part.load_state_dict(source.state_dict())
            for part, source in zip(served.children(), other.children(), strict=True)
        ]
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_served_weights_pass_or_are_refused(measured, route, tmp_path):
    model, plan = measured
    good, x = tuned(model), torch.randn(8, 8)
    served = ROUTES[route](model, good, plan, tmp_path)
    calls, unchecked = int(served.calls), len(pickle.dumps(served))
    with torch.inference_mode():
        assert 0 < error_of(served, good, x) < 1e-2
    assert served.calls == calls + 1
    assert len(pickle.dumps(served)) < unchecked - 16 * 24
    assert watch(served, x).low_share() == 1

    served = ROUTES[route](model, spoiled(model), plan, tmp_path)
    for batch in (x, torch.zeros(8, 8)):  # Zeros would hide the error.
        with pytest.raises(ToleranceError, match=REFUSAL):
            served(batch)
    served.load_state_dict(good.state_dict())
    assert error_of(served, good, x) < 1e-2


def test_only_other_weights_cost_extra_passes(measured, tmp_path, monkeypatch):
    model, plan = measured
    passes, forward, x = [], Counting.forward, torch.randn(8, 8)
    monkeypatch.setattr(Counting, "forward", lambda self, x: (passes.append(1), forward(self, x))[1])
    for served in (castplan.apply(model, plan), by_file(model, plan, tmp_path)):
        served(x), copy.deepcopy(served)(x)
    assert len(passes) == 4
    served, seen = castplan.apply(tuned(model), plan), []
    served.first.register_forward_hook(lambda *_: seen.append(1))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(served, [x] * 4))
    assert (len(passes), len(seen)) == (4 + 2 + 4, 4)


@pytest.mark.parametrize("change", ["write", "adapter"])
def test_a_later_change_to_a_served_model_is_checked(change):
    model = Wrapped(lambda m, x: m.last(m.first(x)), first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    served, x = castplan.apply(model, castplan.convert(model, noise(4, 8)).plan), torch.randn(4, 8)
    served(x)
    if change == "write":
        served.first.weight.mul_(1e4), served.last.weight.mul_(1e4)
    else:
        served.first = nn.Sequential(served.first, Wrapped(lambda m, x: x * 1e6))
    with pytest.raises(ToleranceError, match=REFUSAL):
        served(x)


def test_a_compiled_first_call_is_checked_in_one_graph(measured):
    (model, plan), x = measured, torch.randn(8, 8)
    good = tuned(model)

    def compiled(module):
        torch.compiler.reset()
        return torch.compile(module, backend="eager", fullgraph=True)

    assert 0 < error_of(compiled(castplan.apply(good, plan)), good, x) < 1e-2
    with pytest.raises(ToleranceError, match=REFUSAL):
        compiled(castplan.apply(spoiled(model), plan))(x)
    with castplan.autocast(good, plan):
        assert compiled(good)(x).isfinite().all()
    with castplan.autocast(bad := spoiled(model), plan), pytest.raises(ToleranceError, match=REFUSAL):
        compiled(bad)(x)
    with pytest.raises(CastplanError, match="once on real inputs"):
        torch.export.export(castplan.apply(good, plan), (x,))


@pytest.mark.lengthy
def test_the_check_leaves_a_cache_as_one_call_does():
    model = language_model("llama")
    prompt = prompts_for(model, 5)
    plan, other = castplan.convert(model, prompt).plan, tuned(model)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected, found = (one.generate(**prompt, **options) for one in (other, castplan.apply(other, plan)))
    assert found.past_key_values.get_seq_length() == expected.past_key_values.get_seq_length()
    assert 0 < relative_error(expected.logits[0], found.logits[0]) < 1e-2


@pytest.mark.parametrize("way", ["block", "attached"])
def test_training_checks_the_weights_that_it_starts_from(measured, way):
    (model, plan), x = measured, torch.randn(8, 8)

    def call(trained):
        if way == "block":
            with castplan.autocast(trained, plan):
                return trained(x)
        castplan.attach(trained, plan)
        return trained(x)

    good = tuned(model).train()
    calls = int(good.calls)
    call(good).sum().backward()
    assert (good.training, good.calls, good.first.weight.grad.dtype) == (True, calls + 1, torch.float32)
    with pytest.raises(ToleranceError, match=REFUSAL):
        call(spoiled(model))
    if way == "attached":
        good.load_state_dict(spoiled(model).state_dict())
        with pytest.raises(ToleranceError, match=REFUSAL):
            good(x)
