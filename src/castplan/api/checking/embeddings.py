"""Makes of a file's token states the embedding that its user would get."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from castplan.base.embeddings import EMBEDDING, TOKEN_STATES
from castplan.base.errors import ToleranceError
from castplan.base.folders import MANIFEST
from castplan.base.generation import MASK
from castplan.capture.sentence_models import FILES, MODULES, Pooling, load_pooling, pooling_of, settings_in
from castplan.metrics.outputs import named_outputs
from castplan.models.checkpoints import Checkpoint


def embedding_reader(
    model: Any, library: Path | None, notes: set[str]
) -> Callable[[Mapping[str, Any], Any], Any] | None:
    """A function of a call's arguments and the file's outputs. It is None unless the model is an embedder."""
    if (of_the_model := pooling_of(model)) is None:
        return None
    is_for_the_library = library is not None and any((library / name).exists() for name in (*FILES, MANIFEST))
    of_the_folder = _pooling_in(library, of_the_model).to(model.device) if library and is_for_the_library else None

    def as_read(arguments: Mapping[str, Any], outputs: Any) -> Any:
        named = dict(named_outputs(outputs))
        states = next((named[name] for name in TOKEN_STATES if name in named), None)
        if states is None:
            return outputs
        if of_the_folder is None and EMBEDDING in named:
            return {TOKEN_STATES[0]: states, EMBEDDING: named[EMBEDDING]}
        if of_the_folder is None:
            notes.add("The file gives no embedding, so its token states went through the model's own pooling.")
        pooling = of_the_model if of_the_folder is None else of_the_folder
        embedding = pooling(states.to(model.device).float(), arguments.get(MASK))
        return {TOKEN_STATES[0]: states, EMBEDDING: embedding.detach()}

    return as_read


def _pooling_in(folder: Path, of_the_model: Pooling) -> Pooling:
    """A cosine cannot see that a norm is missing, so the lists of modules are compared."""
    pooling = load_pooling(settings_in(Checkpoint(str(folder))))
    found, wanted = ([type(module).__name__ for module in modules] for modules in (pooling, of_the_model))
    if found != wanted:
        raise ToleranceError(
            f"{folder} would give other embeddings than the model: its {MODULES} lists "
            f"{' and '.join(found) or 'nothing'} after the transformer, and the model has {' and '.join(wanted)}. "
            f"Copy the model's {MODULES} there, with the folders that it names."
        )
    pooling.skipped_tokens = of_the_model.skipped_tokens
    return pooling
