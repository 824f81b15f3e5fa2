"""A converted `SentenceTransformer` or `CrossEncoder`, in the form of the transformer that its folder holds."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from castplan.base.embeddings import EMBEDDING, TOKEN_STATES
from castplan.base.errors import CastplanError
from castplan.fx.module import new_module, parts_of
from castplan.fx.portable import Exportable
from castplan.metrics.outputs import named_outputs
from castplan.process._compat import pytree

_IN_TRANSFORMERS = {"token_embeddings": TOKEN_STATES[0], "scores": "logits"}


class AsItsTransformer:
    """The model takes one mapping and gives it back with more in it. Optimum passes each tensor by its name."""

    def __init__(self, model: Any, source: Any) -> None:
        transformer, *rest = model
        own = getattr(transformer, "module_output_name", None)
        is_pooled = not rest or hasattr(rest[0], "pooling_mode")
        is_overwritten = not is_pooled or any(getattr(module, "module_output_name", None) == own for module in rest)
        given = dict(named_outputs(source.outputs)) if isinstance(source, Exportable) else {}
        if own not in _IN_TRANSFORMERS or own not in given or is_overwritten:
            raise CastplanError(
                f"A folder's file holds the transformer alone, and this {type(model).__name__} does not give its "
                "result. Convert without outputs=, or give a file's name, which ends in .onnx or .xml."
            )
        self._names = {own: _IN_TRANSFORMERS[own]} | ({EMBEDDING: EMBEDDING} if EMBEDDING in given else {})
        self.source = self._rewired(source, [list(given).index(name) for name in self._names])

    def renamed(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """The model's outputs, or what is known of each, as the file has them."""
        return {new: by_name[old] for old, new in self._names.items() if old in by_name}

    def _rewired(self, source: Exportable, kept: list[int]) -> Exportable:
        parts, outputs = parts_of(source.module), self.renamed(source.outputs)
        graph = copy.deepcopy(parts.code.graph)
        results: Any = graph.output_node().args[0]
        graph.output_node().args = (tuple(results[place] for place in kept),)
        [features] = parts.interface.by_argument(parts.interface.slots).values()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        interface = replace(
            parts.interface,
            signature=inspect.Signature([inspect.Parameter(name, kind) for name in features]),
            positional=tuple(features),
            arguments=dict.fromkeys(features),
            by_position=0,
            slots=tuple(replace(slot, name=name) for name, slot in features.items()),
            output_structure=pytree.tree_structure(outputs),
            returns_boxes=False,
            ordered=frozenset(),
        )
        module = new_module(*parts._replace(code=fx.GraphModule(parts.code, graph), interface=interface))
        return replace(source, module=module, outputs=outputs)
