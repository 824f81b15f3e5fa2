"""Finds small quantities that share a tensor with far larger ones, such as scores beside boxes in pixels."""

import torch

from castplan.process.devices import with_float64

_GAP = 30  # Columns that differ by this factor, with none in between, hold different quantities.
_FEWEST_ROWS = 16  # With fewer, a column may be small by chance.
_MOST_COLUMNS = 1024
_ONLY_ROUNDING = 1e-5  # A column this far below the largest may be FP32's own error around zero.


def small_columns(tensor: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
    """Each group of such columns, as an axis and the indices on it. Columns lie on the last axis or on the second."""
    found = []
    for axis in sorted({1, tensor.dim() - 1} if tensor.dim() > 1 else ()):
        if not 1 < tensor.shape[axis] <= _MOST_COLUMNS or tensor.numel() < _FEWEST_ROWS * tensor.shape[axis]:
            continue
        rough = torch.linalg.vector_norm(tensor, dim=[other for other in range(tensor.dim()) if other != axis])
        if rough.max() < _GAP * rough.min():  # That settles most outputs, with no copy of them.
            continue
        columns = with_float64(tensor).nan_to_num(0.0, 0.0, 0.0).movedim(axis, 0).flatten(1)
        sizes, order = torch.linalg.vector_norm(columns, dim=1, dtype=torch.float64).sort(descending=True)
        for gap in (sizes[:-1] > _GAP * sizes[1:]).nonzero().flatten().tolist():
            group = order[gap + 1 :]
            # Columns that are mostly zero, as after a ReLU, are small only because they barely cross a threshold.
            is_dense = 2 * columns[group].count_nonzero() >= columns[group].numel()
            if is_dense and sizes[gap + 1] > _ONLY_ROUNDING * sizes[0]:
                found.append((axis, group.to(tensor.device)))
    return found
