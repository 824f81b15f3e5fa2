"""Names of weights that torch's generated code cannot spell, such as `heads.class.weight`."""

import keyword
import re
from collections.abc import Collection

from torch import fx, nn

# The module that torch generates has attributes of its own, such as `graph` and `code`.
_TAKEN = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph()))) - frozenset(dir(nn.Module()))


def spellable(names: Collection[str], in_ascii: bool = False) -> dict[str, str]:
    """A new name for each one that needs it. TorchScript reads nothing but ASCII."""
    used = {part for name in names for part in name.split(".")}
    parts: dict[str, str] = {}
    for part in sorted(used):
        is_foreign = in_ascii and not part.isascii()
        if keyword.iskeyword(part) or is_foreign or not part.isprintable() or re.search(r'["\\]', part):
            parts[part] = _unused(re.sub(r"[^ -~]", "_", part) if in_ascii else part, {*used, *parts.values()})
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
