"""Real models with default options, judged on inputs and shapes that the search never saw."""

import pytest
import torch
from loaders import load, load_strictly
from machines import Machine
from oracle import probability_moved, relative_error, watch, weight_bytes

import castplan
from benchmarks.models import USUAL, few_inputs, many_inputs
from benchmarks.models import load as pretrained

pytestmark = [pytest.mark.hub, pytest.mark.slow]

# One format each keeps the suite short.
FILES = {"distilgpt2": [".pt"], "flan-t5-small": [".pt2"], "distilbert-sst2": [".onnx"], "resnet-50": []}


@torch.no_grad()
def uncached(model, batch):
    return model(**batch, **({"use_cache": False} if hasattr(model.config, "use_cache") else {}))


@pytest.mark.parametrize("name", USUAL)
def test_generic_and_its_files(name, tmp_path):
    model = pretrained(name, keeps_cache=True)
    samples, unseen = few_inputs(model)
    config = model.config.to_dict()
    result = castplan.convert(model, samples)
    assert model.config.to_dict() == config
    pinned = any(decision.rule == "measured" for decision in result.plan.ops)
    assert weight_bytes(result.module) <= (0.55 if pinned else 0.51) * weight_bytes(model)

    # Older versions of torch assert that an encoder gets two tokens or more.
    if "input_ids" in unseen[0] and (model.can_generate() or torch.__version__ >= "2.13"):
        one_token = {key: value[:, :1] for key, value in unseen[0].items()}
        assert probability_moved(uncached(model, one_token).logits, result.module(**one_token).logits) <= 1e-2
        # A classifier's tokenizer never gives [CLS] alone, whose logits are near 0.
        unseen += [one_token] if model.can_generate() else []
    if "decoder_input_ids" in unseen[0]:
        unseen.append(unseen[0] | {"decoder_input_ids": unseen[0]["decoder_input_ids"][:, :1]})
    references = [uncached(model, batch) for batch in unseen]
    for batch, expected in zip(unseen, references, strict=True):
        kernels = watch(result.module, **batch)
        assert type(kernels.outputs) is type(expected)
        assert relative_error(expected, kernels.outputs) <= 1e-2
        assert probability_moved(expected.logits, kernels.outputs.logits) <= 1e-2
        # A classifier's few samples need much room, so the search pins some layers, and which ones depends on the CPU.
        assert kernels.low_share() >= (0.8 if pinned else 1)

    for suffix in FILES[name]:
        path = result.save(tmp_path / f"m{suffix}").path
        assert path.stat().st_size <= 0.56 * weight_bytes(model)
        module = load_strictly(path) if suffix == ".onnx" else load(path)
        for batch, expected in list(zip(unseen, references, strict=True))[-3:]:
            assert relative_error(expected, module(**batch)) <= 1e-2


@pytest.mark.parametrize("name", ["distilgpt2", "flan-t5-small"])
def test_native(name):
    model = pretrained(name, keeps_cache=True)
    samples, unseen = few_inputs(model)
    module = castplan.convert(model, samples, target="native", metric="logits").module
    for batch in unseen:
        expected, outputs = uncached(model, batch), module(**batch)
        assert relative_error(expected, outputs) <= 1e-2
        assert probability_moved(expected.logits, outputs.logits) <= 1e-2


def test_with_bfloat16_arithmetic_a_classifier_of_images_uses_it_and_openvinos_default_wins_if_it_holds(monkeypatch):
    Machine(monkeypatch, bfloat16=1.7, throughout=1.9)
    model = pretrained("resnet-50")
    (samples, unseen), _ = many_inputs(model, 16)
    result = castplan.convert(model, samples[:1], target="openvino", dtype="bfloat16")
    assert result.report.chosen == "bfloat16 kernels"
    assert relative_error(uncached(model, unseen[0]), result.module(**unseen[0])) <= 1e-2
    assert result.at(tolerance=0.2).report.chosen == "bfloat16 throughout"
