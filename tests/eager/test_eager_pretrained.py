"""`generate()` on real models, with the key-value cache that no plan has seen."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import Kernels, probability_moved, watch, weight_bytes
from safetensors.torch import save_model

import castplan
from benchmarks.models import few_inputs, load

pytestmark = [pytest.mark.hub, pytest.mark.slow]


def generate(model, batch):
    return model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=16).tolist()


@pytest.fixture(scope="module")
def t5():
    model = load("flan-t5-small", keeps_cache=True)
    samples, unseen = few_inputs(model)
    return model, castplan.convert(model, samples).plan, [*unseen, *samples]


def assert_same_tokens(model, batches, generated):
    """FP32 is tied to within 3e-4 after "What a wonderful film!", far below float16's step at that size."""
    identical = 0
    for batch, sequences in zip(batches, generated, strict=True):
        for row, (tokens, expected) in enumerate(zip(sequences, generate(model, batch), strict=True)):
            same = next((at for at, pair in enumerate(zip(tokens, expected, strict=False)) if len(set(pair)) > 1), None)
            identical += same is None
            if same is not None:
                prompt = {key: batch[key][row, None] for key in ("input_ids", "attention_mask")}
                logits = model(**prompt, decoder_input_ids=torch.tensor([tokens[:same]])).logits[0, -1]
                assert logits[expected[same]] - logits[tokens[same]] < 1e-3
    assert identical >= 8


def test_t5_is_served_in_float16_where_autocast_gives_nan(t5):
    model, plan, unseen = t5
    with torch.autocast("cpu", torch.float16):
        assert watch(model, **unseen[0]).outputs.logits.isnan().any()
    served = castplan.apply(model, plan)
    assert weight_bytes(served) <= 0.56 * weight_bytes(model)
    with ThreadPoolExecutor(2) as pool:
        assert_same_tokens(model, unseen, list(pool.map(lambda batch: generate(served, batch), unseen)))
    with Kernels() as kernels:
        generate(served, unseen[1])
    assert kernels.low_share() > 0.99


def test_t5_generates_over_master_weights(t5):
    model, plan, unseen = t5
    with castplan.autocast(model, plan):
        generated = [generate(model, batch) for batch in unseen]
        assert watch(model, **unseen[0]).low_share() > 0.9
    assert_same_tokens(model, unseen, generated)


@pytest.mark.parametrize("writer", ["safetensors", "transformers"])
def test_t5_reloads_into_a_model_with_no_weights(t5, writer, tmp_path):
    model, plan, unseen = t5
    served = castplan.apply(model, plan)
    if writer == "transformers":
        served.save_pretrained(tmp_path, max_shard_size="100MB")
    else:
        save_model(served, tmp_path / "model.safetensors")
    assert sum(file.stat().st_size for file in tmp_path.glob("*.safetensors")) <= 0.56 * weight_bytes(model)
    with torch.device("meta"):
        blank = type(model)(model.config).eval()
    again = castplan.apply(blank, plan, weights=tmp_path)
    assert torch.equal(again(**unseen[1]).logits, served(**unseen[1]).logits)


def test_gpt2_decodes_under_a_native_plan():
    model = load("distilgpt2", keeps_cache=True)
    samples, unseen = few_inputs(model)
    served = castplan.apply(model, castplan.convert(model, samples, target="native", metric="logits").plan)
    steps = served.generate(**unseen[0], max_new_tokens=16, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        expected = model(steps.sequences[:, :-1]).logits[:, -len(steps.logits) :]
    assert probability_moved(expected, torch.stack(steps.logits, dim=1)) <= 1e-2
