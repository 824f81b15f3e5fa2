"""Error feedback: each column's rounding error is made up for by the later columns whose inputs go with its own.

This is GPTQ (arXiv 2210.17323) in the form of LDLQ (arXiv 2307.13304), which needs one factorisation. The columns go
in blocks that know nothing of each other, so few samples suffice and all the blocks are rounded at once.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_WIDEST_BLOCK = 384
_STRIDE = 32  # The errors of so many columns are passed on in one product.


class Feedback:
    def __init__(self, moments: Tensor, damping: float) -> None:
        """`moments` come from `second_moments`. `damping` is the share of each variance that is not trusted."""
        variances = moments.diagonal(dim1=1, dim2=2)
        # A channel that was quiet or dead in the samples may not stay so.
        trusted = variances + variances.mean().clamp(min=torch.finfo(moments.dtype).tiny ** 0.5) / 8
        damped = moments + torch.diag_embed(damping * trusted)
        upper = torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2)
        self._factor = upper / upper.diagonal(dim1=1, dim2=2)[:, None]  # Column k says what k takes from those before.

    def remaining(self, rows: Tensor) -> Tensor:
        """For each channel, the mean square through which its weights' rounding still reaches the result."""
        blocks = _in_blocks(rows).mT
        solved = torch.linalg.solve_triangular(self._factor, blocks, upper=True, unitriangular=True)
        return solved.square().mean(-1).flatten()[: rows.shape[1]]

    def rounded(self, matrix: Tensor, steps: Tensor, limits: tuple[int, int]) -> Tensor:
        """The whole numbers for a matrix of (outputs, inputs), whose every weight has its step in `steps`."""
        weights, steps = _in_blocks(matrix).mT.contiguous(), _in_blocks(steps, fill=1).mT.contiguous()
        numbers, errors, takes = weights.clone(), torch.empty_like(weights), self._factor.mT.contiguous()
        for start in range(0, weights.shape[1], _STRIDE):
            stride = slice(start, start + _STRIDE)
            numbers[:, stride].baddbmm_(takes[:, stride, :start], errors[:, :start])
            for column in range(start, start + _STRIDE):
                own, before = slice(column, column + 1), slice(start, column)
                wanted = torch.baddbmm(numbers[:, own], takes[:, own, before], errors[:, before])
                torch.clamp(wanted.div_(steps[:, own]).round_(), *limits, out=numbers[:, own])
                torch.addcmul(weights[:, own], numbers[:, own], steps[:, own], value=-1, out=errors[:, own])
        return numbers.flatten(0, 1)[: matrix.shape[1]].t().contiguous()


def second_moments(centred_rows: Tensor) -> Tensor:
    blocks = _in_blocks(centred_rows)
    return blocks.mT @ blocks / len(centred_rows)


def _in_blocks(rows: Tensor, fill: float = 0) -> Tensor:
    """As (blocks, rows, columns of a block), with the last block filled up."""
    count = math.ceil(rows.shape[1] / _WIDEST_BLOCK)
    width = _STRIDE * math.ceil(rows.shape[1] / count / _STRIDE)
    if missing := count * width - rows.shape[1]:
        rows = functional.pad(rows, (0, missing), value=fill)
    return rows.unflatten(1, (count, width)).transpose(0, 1)
