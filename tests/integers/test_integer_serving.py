"""`apply` with a plan that has integers."""

import copy
import io

import pytest
import safetensors.torch
import torch
from integer_models import image_model, images, plan_with, text_model, texts, with_scheme
from language_models import language_model, prompts_for
from oracle import relative_error, watch

import castplan


@pytest.fixture(scope="module")
def plan():
    return with_scheme(text_model(), texts(), "native", "rotated int8 by token", "prepacked-int8").plan


@pytest.fixture
def served(plan):
    return castplan.apply(text_model(), plan, samples=texts())


def test_it_runs_the_kernels_of_the_converted_module(plan, served):
    x, converted = texts(seed=2)[0], castplan.convert(text_model(), texts(), plan=plan).module
    assert watch(served, x).count("qlinear_pointwise") == 4
    assert relative_error(converted(x), served(x)) < 0.5 * relative_error(text_model()(x), served(x)) < 0.015
    assert served.head.weight is served.table.weight


def test_convolutions():
    plan, x = plan_with(image_model(), images(), "openvino", "int8 with fixed scales"), images(side=9, seed=2)[0]
    served = castplan.apply(image_model(), plan, samples=images())
    assert relative_error(castplan.convert(image_model(), images(), plan=plan).module(x), served(x)) < 2e-3
    assert relative_error(image_model()[3].weight, served[3].weight + 0) < 0.05


def test_its_checkpoint_loads_without_samples(plan, served, tmp_path):
    safetensors.torch.save_model(served, path := tmp_path / "served.safetensors")
    with torch.device("meta"):
        blank = text_model()
    x = texts(seed=2)[0]
    assert torch.equal(castplan.apply(blank, plan, weights=path)(x), served(x))
    other = castplan.apply(text_model(seed=4), plan, samples=texts())
    other.load_state_dict(served.state_dict())
    assert torch.equal(other(x), served(x))


def test_copies_and_pickles(served):
    x, file = texts(seed=2)[0], io.BytesIO()
    torch.save(served, file)
    for twin in (copy.deepcopy(served), torch.load(io.BytesIO(file.getvalue()), weights_only=False), served.to("cpu")):
        assert torch.equal(twin(x), served(x))


def test_other_code_reads_the_weights_values_and_cannot_write_them(served):
    for name in ("down", "up.weight", "table.weight"):
        weight = served.get_parameter(name)
        assert weight.dtype == torch.float32
        assert relative_error(text_model().get_parameter(name), weight.detach()) < 0.05
    for write in (
        lambda: served.up.weight.mul_(2),
        lambda: served.up.weight.data.zero_(),
        lambda: torch.nn.init.normal_(served.up.weight),
        lambda: served.load_state_dict(text_model().state_dict()),
    ):
        with pytest.raises(castplan.CastplanError, match="stored as integers"):
            write()


def test_it_needs_samples_or_its_own_checkpoint(plan, served, tmp_path):
    safetensors.torch.save_model(text_model(), fp32 := tmp_path / "fp32.safetensors")
    for options in ({}, {"weights": fp32}):
        with pytest.raises(castplan.CastplanError, match="Pass samples=, or as weights="):
            castplan.apply(text_model(), plan, **options)
    state = {name: part for name, part in served.state_dict().items() if not name.endswith("token_offset")}
    safetensors.torch.save_file(state, damaged := tmp_path / "damaged.safetensors")
    with pytest.raises(castplan.CastplanError, match="incomplete"):
        castplan.apply(text_model(), plan, weights=damaged)
    with pytest.raises(castplan.CastplanError, match="float schemes alone"), castplan.autocast(text_model(), plan):
        pass


@pytest.mark.lengthy
def test_it_can_be_compiled(served):
    x = texts(seed=2)[0]
    with torch.no_grad():
        assert relative_error(served(x), torch.compile(served, backend="eager", fullgraph=True)(x)) < 1e-2


@pytest.mark.lengthy
def test_transformers_is_not_given_a_folder_that_it_would_load_wrongly(tmp_path):
    model = language_model("gpt2")
    samples = [prompts_for(model, 30, 22) for _ in range(4)]
    served = castplan.apply(model, castplan.convert(model, samples, dtype="int8", tolerance=0.1).plan, samples=samples)
    assert 1e-4 < relative_error(model(**samples[0]).logits, served(**samples[0]).logits) < 0.1
    with pytest.raises(castplan.CastplanError, match="transformers cannot load integer weights"):
        served.save_pretrained(tmp_path)
