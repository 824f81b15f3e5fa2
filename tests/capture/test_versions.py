"""What happens as transformers moves on."""

import pytest
import transformers
from language_models import language_model, prompts_for
from models import Wrapped, noise

import castplan
from castplan.capture import versions


class WithAnotherCache(transformers.GPT2LMHeadModel):
    """It generates, but its outputs have no cache where castplan looks for one."""

    def forward(self, input_ids, attention_mask=None, use_cache=None, return_dict=None, **_):
        logits = super().forward(input_ids, attention_mask=attention_mask, use_cache=False).logits
        return transformers.utils.ModelOutput(logits=logits)


def failure_of(model, samples, **options):
    with pytest.raises(castplan.CastplanError) as failure:
        castplan.convert(model, samples, **options)
    return str(failure.value)


def test_a_failed_capture_names_a_transformers_that_is_newer_than_any_tested(monkeypatch):
    model = WithAnotherCache(language_model("gpt2").config).eval()
    monkeypatch.setattr(versions, "NEWEST_TRANSFORMERS", (99, 0))
    plain = failure_of(model, prompts_for(model, 4), task="generate")
    assert "been tested" not in plain
    monkeypatch.setattr(versions, "NEWEST_TRANSFORMERS", (4, 57))
    advised = failure_of(model, prompts_for(model, 4), task="generate")
    assert advised.startswith(plain)
    assert f"transformers {transformers.__version__}," in advised
    assert 'pip install "transformers<4.58"' in advised
    unrelated = failure_of(Wrapped(lambda m, x: x.no_such_method()), noise(2, 2))
    assert "been tested" not in unrelated


def test_a_crash_becomes_an_error_that_names_it(monkeypatch):
    model = language_model("gpt2")
    monkeypatch.setattr(versions, "NEWEST_TRANSFORMERS", (4, 57))
    raises = pytest.raises(castplan.CastplanError, match=r"\(AttributeError: .*renamed.*\)\. The cause may be")
    with raises, versions.naming_an_untested_transformers(model):
        model.renamed()
