"""Real models with default options, judged on inputs and shapes that the search never saw."""

import pytest
import torch
from oracle import probability_moved, relative_error, watch, weight_bytes
from real_inputs import MODELS

import castplan

pytestmark = pytest.mark.hub


@torch.no_grad()
def uncached(model, batch):
    return model(**batch, **({"use_cache": False} if hasattr(model.config, "use_cache") else {}))


@pytest.mark.parametrize("name", MODELS)
def test_generic(name):
    model, samples, unseen = MODELS[name]()
    config = model.config.to_dict()
    module = castplan.convert(model, samples).module
    assert model.config.to_dict() == config
    assert weight_bytes(module) <= 0.56 * weight_bytes(model)

    if "input_ids" in unseen[0]:
        unseen.append({key: value[:, :1] for key, value in unseen[0].items()})
    if "decoder_input_ids" in unseen[0]:
        unseen.append(unseen[0] | {"decoder_input_ids": unseen[0]["decoder_input_ids"][:, :1]})
    for batch in unseen:
        expected, kernels = uncached(model, batch), watch(module, **batch)
        assert type(kernels.outputs) is type(expected)
        assert relative_error(expected, kernels.outputs) <= 1e-2
        assert probability_moved(expected.logits, kernels.outputs.logits) <= 1e-2
        assert kernels.low_share() >= 0.9


@pytest.mark.parametrize("name", ["distilgpt2", "flan-t5-small"])
def test_native(name):
    model, samples, unseen = MODELS[name]()
    module = castplan.convert(model, samples, target="native", metric="logits").module
    for batch in unseen:
        expected, outputs = uncached(model, batch), module(**batch)
        assert relative_error(expected, outputs) <= 1e-2
        assert probability_moved(expected.logits, outputs.logits) <= 1e-2
