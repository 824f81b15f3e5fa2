"""Names of weights that torch's generated code cannot spell, such as `heads.class.weight`."""

import keyword
import re
from collections.abc import Collection

from torch import fx, nn

# The module that torch generates has attributes of its own, such as `graph` and `code`.
_TAKEN = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph()))) - frozenset(dir(nn.Module()))


def spellable(names: Collection[str]) -> dict[str, str]:
    """A new name for each one that needs it."""
    used = {part for name in names for part in name.split(".")}
    parts: dict[str, str] = {}
    for part in sorted(used):
        if keyword.iskeyword(part) or re.search(r'["\\\n\r]', part):
            parts[part] = _unused(part, {*used, *parts.values()})
    roots = {part: _unused(part, used) for part in used & _TAKEN}

    def renamed(name: str) -> str:
        root, *rest = (parts.get(part, part) for part in name.split("."))
        return ".".join([roots.get(root, root), *rest])

    return {name: renamed(name) for name in names if renamed(name) != name}


def _unused(part: str, used: Collection[str]) -> str:
    name = re.sub(r"\W", "_", part) + "_"
    while name in used:
        name += "_"
    return name
