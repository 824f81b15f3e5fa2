"""The link from a result back to its model, with which `save` can search again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from castplan.torchlib.weights import writes_to


@dataclass(frozen=True)
class Again:
    """What it takes to repeat a conversion. It does not keep the model alive."""

    find_model: Callable[[], Any]
    search: Callable[..., Any]
    writes: list[int]

    def search_for(self, module: nn.Module) -> Callable[..., Any] | None:
        """None if the model is gone, or if the user has changed the module, which a new search would undo."""
        model = self.find_model() if writes_to(module) == self.writes else None
        return None if model is None else partial(self.search, model)

    def __reduce__(self) -> Any:
        """A copy cannot take the link to the model along."""
        return type(None), ()
