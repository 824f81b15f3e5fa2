"""The error for an op that a format cannot hold."""

from torch import fx

from castplan.base.errors import CastplanError
from castplan.fx import nodes


def unsupported(format: str, node: fx.Node, detail: str = "") -> CastplanError:
    name = nodes.name_of(node) or getattr(node.target, "__name__", str(node.target))
    is_operator = not name.startswith("higher_order::") and "::" in name
    able = [other for other in ("pt2", *(("torchscript", "aoti") if is_operator else ())) if other != format]
    where = f" ({source})" if (source := nodes.source_of(node)) else ""
    return CastplanError(
        f"The {format} format cannot hold {name}{where}{f': {detail}' if detail else ''}. "
        f"Formats that can: {', '.join(able)}."
    )
