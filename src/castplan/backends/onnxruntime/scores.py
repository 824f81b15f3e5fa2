"""Finds the low attention ops whose scores may be low too.

torch's kernel keeps the scores in FP32, so a plan has never seen them. In ONNX they are the result of a low matmul.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from castplan.backends.onnxruntime.outline import has_markers
from castplan.fx import nodes
from castplan.inputs.samples import Batch
from castplan.ops.aten import kind_of
from castplan.ops.attention import for_each_query_head
from castplan.ops.casting import EMULATED, LOW, emulated
from castplan.process._compat import pytree
from castplan.process.state import seeded

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_HEADROOM = 16  # Other inputs may give larger scores than the samples do.
_SHARE_OF_TOLERANCE = 0.5


def low_attention(program: ExportedProgram) -> set[str]:
    """The names of the low attention ops, outside branches and loops."""
    found = program.graph.find_nodes(op="call_function", target=_ATTENTION)
    return {node.name for node in found if nodes.example_of(node).dtype in LOW}


def harmed_by_low_scores(program: ExportedProgram, batches: Sequence[Batch], limit: float) -> set[str]:
    """The names of the attention ops whose scores come near overflow on these batches, or lose too much by rounding."""
    if has_markers(program.graph):
        return low_attention(program)
    module = program.module()
    for name, buffer in list(module.named_buffers()):  # The model may write to these, and the file holds them.
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    watcher = _Watcher(module, limit * _SHARE_OF_TOLERANCE)
    for batch in batches:
        inputs = pytree.tree_leaves(tuple(batch.map(torch.clone)))
        with torch.no_grad(), seeded(next(x.device for x in inputs if isinstance(x, torch.Tensor))):
            watcher.run(*inputs, enable_io_processing=False)
    return watcher.harmed


class _Watcher(fx.Interpreter):
    def __init__(self, module: torch.nn.Module, limit: float) -> None:
        super().__init__(module)
        self.harmed: set[str] = set()
        self._limit = limit

    def run_node(self, node: fx.Node) -> Any:
        name = nodes.name_of(node)
        if not name.startswith("aten::") or kind_of(name) not in EMULATED:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is _ATTENTION and args[0].dtype in LOW and _is_harmed(self._limit, *args, **kwargs):
            self.harmed.add(node.name)
        operator: Any = node.target
        return emulated(operator, args, kwargs)


def _is_harmed(
    limit: float,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    low = query.dtype
    if enable_gqa:
        key, value = for_each_query_head(query, key, value)
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if (scores.abs() > torch.finfo(low).max / _HEADROOM).any():
        return True
    if is_causal:
        attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if attn_mask is None:
        attn_mask = torch.zeros_like(scores)
    elif attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    exact, rounded = (
        masked.softmax(-1, dtype=torch.float32).nan_to_num() @ value.float()
        for masked in (scores + attn_mask, scores.to(low) + attn_mask.to(low))
    )
    return bool((rounded - exact).norm() > limit * exact.norm())
