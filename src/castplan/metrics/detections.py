"""The "detections" metric. After NMS, a tiny error reorders rows and tips those at a threshold in or out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from castplan.base.errors import CastplanError
from castplan.process._compat import pytree

_SAME_BOX = 0.9  # Two boxes that overlap this much are the same one.
_TIE = 0.01  # A score or an overlap this near to a threshold is a tie.
_ROUND_THRESHOLD = 0.05  # People set score thresholds to multiples of this.
_MOST_TIES = 0.1  # At most this share of the rows may be ties.


class Rows(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor
    labels: torch.Tensor  # It has a row for each box, with any number of integer columns.
    extras: list[torch.Tensor]  # Any other columns, such as masks and keypoints.


def aligned(reference: Any, outputs: Any) -> tuple[list[Any], list[Any], float]:
    """Both sides' leaves with matched rows in one order, and the error due to rows that have no match."""
    pairs = list(zip(_groups(reference), _groups(outputs), strict=True))
    if not any(isinstance(want, Rows) for want, _ in pairs):
        raise CastplanError(
            'metric="detections" found no detections in the outputs. It reads a dict or tuple of N x 4 boxes, N '
            "scores and N labels, or an N x 6 tensor of all three. Use another metric, or pass a function."
        )
    expected, actual, unmatched = [], [], 0.0
    for want, got in pairs:
        if isinstance(want, Rows) and isinstance(got, Rows):
            first, second = _match(want, got)
            unmatched = max(unmatched, _unmatched_error(want, got, first, second))
            expected += [part[first] for part in (want.boxes, want.scores, *want.extras)]
            actual += [part[second] for part in (got.boxes, got.scores, *got.extras)]
        else:
            expected.append(want)
            actual.append(got)
    return expected, actual, unmatched


def _groups(tree: Any) -> Iterator[Any]:
    """Each image's rows, and every other leaf as it is."""
    has_floats = isinstance(tree, torch.Tensor) and tree.is_floating_point()
    if has_floats and tree.dim() in (2, 3) and tree.shape[-1] in (5, 6):
        tree = tree[..., :4], tree[..., 4], tree[..., 5:].round().long()
    if pytree.tree_is_leaf(tree):
        yield tree
        return
    children = pytree.tree_leaves(tree, is_leaf=lambda node: node is not tree)
    named = dict(tree) if isinstance(tree, Mapping) else {}
    floats = [child for child in children if isinstance(child, torch.Tensor) and child.is_floating_point()]
    boxes = named.get(
        "boxes", next((tensor for tensor in floats if tensor.dim() in (2, 3) and tensor.shape[-1] == 4), None)
    )
    rows: Any = getattr(boxes, "shape", (None,))[:-1]
    scores = named.get("scores", next((tensor for tensor in floats if tensor.shape == rows), None))
    if not isinstance(boxes, torch.Tensor) or not isinstance(scores, torch.Tensor):
        yield from (group for child in children for group in _groups(child))
        return

    others = [child for child in children if child is not boxes and child is not scores]
    by_row = [other.cpu() for other in others if isinstance(other, torch.Tensor) and other.shape[: len(rows)] == rows]
    yield from (other for other in others if not isinstance(other, torch.Tensor) or other.shape[: len(rows)] != rows)
    for image in range(rows[0]) if len(rows) == 2 else [slice(None)]:
        parts = [column[image] for column in by_row]
        integers = [part for part in parts if not part.is_floating_point() and part.dtype != torch.bool]
        columns = [torch.zeros(rows[-1], dtype=torch.long), *integers]
        extras = [part.float() for part in parts if part.is_floating_point() or part.dtype == torch.bool]
        yield Rows(boxes[image].float().cpu(), scores[image].float().cpu(), torch.column_stack(columns), extras)


def _overlaps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    def area(boxes: torch.Tensor) -> torch.Tensor:
        return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)

    a, b = first[:, None], second[None]
    shared = area(torch.cat([torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:])], -1))
    return (shared / (area(a) + area(b) - shared)).nan_to_num(0.0)


def _same_label(first: Rows, second: Rows) -> torch.Tensor:
    return (first.labels[:, None] == second.labels[None]).all(-1)


def _match(want: Rows, got: Rows) -> tuple[list[int], list[int]]:
    """The nearest pairs first. A box with no area has no overlap, so near corners count too."""
    distance = (want.boxes[:, None] - got.boxes[None]).abs().amax(-1)
    is_near = distance <= _TIE * want.boxes.abs().amax(-1, keepdim=True)
    candidates = ((is_near | (_overlaps(want.boxes, got.boxes) >= _SAME_BOX)) & _same_label(want, got)).nonzero()
    closeness = (distance + (want.scores[:, None] - got.scores[None]).abs())[candidates.unbind(1)]
    partners: dict[int, int] = {}
    taken: set[int] = set()
    for first, second in candidates[closeness.argsort()].tolist():
        if first not in partners and second not in taken:
            partners[first] = second
            taken.add(second)
    return list(partners), list(partners.values())


def _unmatched_error(want: Rows, got: Rows, first: list[int], second: list[int]) -> float:
    """0 if every row without a match is a near-tie, and they are few. Otherwise the share of such rows, or 1."""
    lonely = 0
    for own, other, matched in ((want, got, first), (got, want, second)):
        rows = sorted(set(range(len(own.scores))) - set(matched))
        suppressed = _could_be_suppressed(own, other)[rows] & bool(matched)
        if not (_is_at_cutoff(own, other)[rows] | suppressed).all():
            return 1.0
        lonely += len(rows)
    total = len(want.scores) + len(got.scores)
    return 0.0 if lonely <= max(2, _MOST_TIES * total) else lonely / total


def _is_at_cutoff(own: Rows, other: Rows) -> torch.Tensor:
    """The score ties with the other side's last row, or is below that and just above a round threshold."""
    last = other.scores.min() if len(other.scores) else torch.tensor(torch.inf)
    is_at_round_number = (own.scores + 1e-6) % _ROUND_THRESHOLD < _TIE / 2
    return ((own.scores - last).abs() <= _TIE) | ((own.scores < last) & is_at_round_number)


def _could_be_suppressed(own: Rows, other: Rows) -> torch.Tensor:
    """A row on the other side, with a score as high, overlaps it as much as any two rows that NMS kept there."""
    kept = (_overlaps(other.boxes, other.boxes) * _same_label(other, other)).triu(1)
    least = max(kept.max().item() - _TIE if kept.numel() else 0, 0.1)
    is_as_high = other.scores[None] >= own.scores[:, None] - _TIE
    return (is_as_high & (_overlaps(own.boxes, other.boxes) >= least)).any(1)
