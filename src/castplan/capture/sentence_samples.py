"""Turns texts into the batches that a `SentenceTransformer` or a `CrossEncoder` makes of them."""

from itertools import cycle
from typing import Any

from castplan.base.errors import CastplanError
from castplan.capture.sentence_models import RERANKER, distinct_prompts, leaves_prompts_out, sentence_class_of
from castplan.inputs.samples import read_batches
from castplan.inputs.sources import Source, Sourced, in_batches


def with_texts_read(model: Any, samples: Any) -> Any:
    """The texts as the model's own batches. Samples of any other kind, or for any other model, pass through."""
    kind, texts = sentence_class_of(model), [samples] if isinstance(samples, str) else samples
    if not (kind and isinstance(texts, list | tuple) and texts and all(map(_parts_of, texts))):
        return samples
    sources = [Source(f"text {number}", _parts_of(text)) for number, text in enumerate(texts, 1)]
    sources = list({source.texts: source for source in sources}.values())  # A repeat would not be unseen.
    if odd := [source for source in sources if len(source.texts) != (2 if kind == RERANKER else 1)]:
        wanted = "pairs, as in [(query, passage), ...]" if kind == RERANKER else "single texts"
        raise CastplanError(f"A {kind} takes a list of {wanted}, and {odd[0].origin} has {len(odd[0].texts)}.")
    prompts = distinct_prompts(model.prompts, model.default_prompt_name)[: 1 if leaves_prompts_out(model) else None]
    if leaves_prompts_out(model) and prompts[0]:
        raise CastplanError(
            "This model leaves its default prompt out of the pooling, in code that cannot be captured. Save it with "
            "model.save(FOLDER), and run castplan convert hf:FOLDER."
        )

    def features(rows: Any, prompt: str) -> Any:
        found = model.preprocess([row.texts if kind == RERANKER else row.texts[0] for row in rows], prompt=prompt)
        found.pop("prompt_length", None)  # Nothing reads it, and all batches must have the same keys.
        return (found,)

    groups = in_batches(sources)
    return Sourced(read_batches(map(features, groups, cycle(prompts)), None), groups)


def _parts_of(text: Any) -> tuple[str, ...]:
    """The strings in a text or a sequence of texts. Anything else has none."""
    parts = text if isinstance(text, list | tuple) else [text]
    return tuple(parts) if all(isinstance(part, str) for part in parts) else ()
