"""What users stored with a released castplan opens whole, and gives what it gave then."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from oracle import relative_error, watch
from released.stored_files import attention, convnet, mlp

import castplan

RELEASES = sorted(Path(__file__).parent.glob("version-*"))
PLANS_FOR_RUNTIMES = sorted(Path(__file__).parent.glob("version-*/mlp-for-*.json"))
SAME = 2e-3  # low kernels round differently on other CPUs

on_each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
on_each_model = pytest.mark.parametrize("build", [mlp, convnet, attention], ids=lambda build: build.__name__)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def call_of(folder, build, kind):
    calls = safetensors.torch.load_file(folder / "calls.safetensors")
    return calls[build.__name__], calls[f"{build.__name__}-{kind}"]


def unpickled(folder, build, kind):
    return torch.load(folder / f"{build.__name__}-{kind}.pickle", weights_only=False)


def assert_says_the_same(plan):
    """A plan may be written again in a newer version of the format."""
    stored, rewritten = json.loads(plan.read_text()), json.loads(castplan.Plan.load(plan).to_json())
    assert rewritten == {**stored, "version": rewritten["version"]}


def heavy_kernels(module, sample):
    heavy = ("mm", "linear", "conv", "attention")
    calls = watch(module, sample).calls
    return [(name, floats[0].dtype) for name, floats, _ in calls if any(word in name for word in heavy) and floats]


@on_each_release
@on_each_model
@pytest.mark.parametrize("kind", ["converted", "served", "pinned"])
def test_pickles_open_and_can_be_stored_again(folder, build, kind):
    sample, expected = call_of(folder, build, kind)
    module = unpickled(folder, build, kind)
    assert relative_error(expected, module(sample)) <= SAME
    assert torch.equal(copy.deepcopy(module)(sample), module(sample))


@on_each_release
@on_each_model
def test_plans_give_the_kernels_and_weights_of_the_pickles(folder, build):
    plan, (sample, expected) = folder / f"{build.__name__}.json", call_of(folder, build, "converted")
    assert_says_the_same(plan)
    fresh = {"converted": castplan.convert(build(), sample, plan=plan).module, "served": castplan.apply(build(), plan)}
    assert relative_error(expected, fresh["converted"](sample)) <= SAME
    for kind, module in fresh.items():
        stored = unpickled(folder, build, kind)
        module(sample), stored(sample)  # a served model packs its weights in its first call
        assert heavy_kernels(module, sample) == heavy_kernels(stored, sample)
        module.load_state_dict(stored.state_dict())
        assert torch.equal(module(sample), stored(sample))


@on_each_release
@on_each_model
def test_a_served_models_safetensors_load(folder, build):
    (sample, expected), blank = call_of(folder, build, "served"), build()
    for weight in blank.parameters():
        weight.zero_()
    served = castplan.apply(blank, folder / f"{build.__name__}.json", weights=folder / f"{build.__name__}.safetensors")
    assert relative_error(expected, served(sample)) <= SAME


def test_a_module_whose_ops_differ_still_tells_them_apart():
    folder, model = RELEASES[1], attention()
    sample, _ = call_of(folder, attention, "served")
    stored = unpickled(folder, attention, "mixed")
    stored_again = pickle.loads(pickle.dumps(stored))
    for served in (stored, stored_again, castplan.apply(model, folder / "attention-mixed.json")):
        first, _, last, *_ = heavy_kernels(served, sample)  # Attention lies between the two projections.
        assert (first[1], last[1]) == (torch.float16, torch.float32)


@on_each_release
def test_a_pickled_module_keeps_its_size_guards(folder):
    module = unpickled(folder, mlp, "converted")
    assert module(torch.randn(1, 8)).shape == (1, 1, 16)
    with pytest.raises(castplan.CastplanError, match=r"has shape \(3, 12\)"):
        module(torch.randn(3, 12))


@on_each_release
def test_a_pickled_model_keeps_its_pins(folder):
    model = unpickled(folder, mlp, "pinned")
    with torch.autocast("cpu"):
        assert watch(model, torch.randn(3, 16)).dtypes("addmm") == {torch.float32}


@pytest.mark.parametrize("plan", PLANS_FOR_RUNTIMES, ids=lambda plan: f"{plan.parent.name}-{plan.stem}")
def test_plans_for_runtimes_convert(plan):
    sample, expected = call_of(plan.parent, mlp, "converted")
    assert_says_the_same(plan)
    assert relative_error(expected, castplan.convert(mlp(), sample, plan=plan).module(sample)) <= 1e-2
