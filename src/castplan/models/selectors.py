"""Spells module classes and instances as the text that a policy holds."""

import glob
from collections.abc import Iterable

from torch import nn

from castplan.base.errors import CastplanError
from castplan.models.python_model import qualified_name

Selector = str | type[nn.Module] | nn.Module


Selectors = Selector | Iterable[Selector]


def as_text(option: str, selectors: Selectors, model: object) -> tuple[str, ...]:
    is_single = isinstance(selectors, str | type | nn.Module) or not isinstance(selectors, Iterable)
    given: Iterable[object] = [selectors] if is_single else selectors  # type: ignore[assignment]
    texts = [text for selector in given for text in _spellings(option, selector, model)]
    return tuple(sorted(set(texts)))


def _spellings(option: str, selector: object, model: object) -> list[str]:
    modules = list(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else []
    if isinstance(selector, str):
        # A module that is registered under several names may run under any of them.
        named = dict(modules).get(selector)
        return [
            selector,
            *(glob.escape(path) for path, module in modules if module is named and path != selector),
        ]
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        return [qualified_name(selector)]
    if not isinstance(selector, nn.Module):
        raise CastplanError(
            f"{option}: {selector!r} is not a selector. Give a module path or glob, a module class or instance, "
            'or an op name such as "aten::softmax".'
        )
    paths = [glob.escape(path) for path, module in modules if module is selector]
    if not paths:
        raise CastplanError(
            f"{option}: this {type(selector).__name__} is not part of the model being converted. Give its path instead."
        )
    return paths
