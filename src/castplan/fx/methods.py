"""The module that a conversion of several methods returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.fx.module import ConvertedModule, Parts, new_module


@stored_as("converted methods")
class ConvertedMethods(nn.Module):
    """Each method is a converted module of its own, and all of them read this one's weights."""

    converted_methods: dict[str, ConvertedModule]

    def __init__(self, methods: Mapping[str, Parts]) -> None:
        """Weights of one name must be equal in all the methods."""
        super().__init__()
        self.converted_methods = {name: new_module(*parts, tree=self) for name, parts in methods.items()}
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self.converted_methods:
            raise CastplanError(
                f"forward had no samples, so it was not converted. Call {' or '.join(self.converted_methods)}."
            )
        return self.converted_methods["forward"](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        methods = vars(self).get("converted_methods", {})
        return methods[name] if name in methods else super().__getattr__(name)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        for method in self.converted_methods.values():
            method._apply(fn, recurse)
        return self
