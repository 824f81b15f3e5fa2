"""What is done to a layer's input so that it loses less by rounding, and what its weights do to make up for that.

Each channel is centred, and smoothed as in SmoothQuant (arXiv 2211.10438) and AWQ (arXiv 2306.00978). A rotation
then spreads each outlier over its neighbours, as in QuaRot (arXiv 2404.00456) but in small blocks.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from castplan.core.precisions import ROTATION, Inputs, Integers
from castplan.weights.channels import Channels
from castplan.weights.layers import rounded_inputs
from castplan.weights.rounding import in_groups, scales_for


class Shaping(NamedTuple):
    """The layer reads `rotated(x * gain + shift, rotation)`."""

    gain: Tensor | None = None
    shift: Tensor | None = None
    rotation: Tensor | None = None

    def of(self, rows: Tensor) -> Tensor:
        rows = rows if self.gain is None else rows * self.gain
        return rotated(rows if self.shift is None else rows + self.shift, self.rotation)

    def made_up_for(self, matrix: Tensor) -> Tensor:
        return rotated(matrix if self.gain is None else matrix / self.gain, self.rotation)

    def undone(self, matrix: Tensor) -> Tensor:
        """The inverse of `made_up_for`."""
        matrix = rotated(matrix, self.rotation)
        return matrix if self.gain is None else matrix * self.gain


def rotated(rows: Tensor, rotation: Tensor | None) -> Tensor:
    return rows if rotation is None else (rows.reshape(-1, len(rotation)) @ rotation).reshape_as(rows)


def rotation_for(integers: Integers) -> Tensor | None:
    return _hadamard() if integers.is_rotated else None


@cache
def _hadamard() -> Tensor:
    """The Hadamard matrix, scaled so that it is its own inverse."""
    with torch.inference_mode(False), torch.device("cpu"):
        matrix, step = torch.ones(1, 1, dtype=torch.float32), torch.tensor([[1, 1], [1, -1]], dtype=torch.float32)
        while len(matrix) < ROTATION:
            matrix = torch.kron(step, matrix)
        return matrix / ROTATION**0.5


def noise_of(matrix: Tensor, rows: Tensor, shaping: Shaping, channels: Channels | None, integers: Integers) -> Tensor:
    """For each row of the matrix, the mean square of the error that the scheme gives its result on these inputs."""
    weights = shaping.made_up_for(matrix)
    # The bias takes up the error that the mean input meets.
    through = (
        rows.square().mean(0) if channels is None else (rows - channels.mean).square_().mean(0) * channels.remaining
    )
    through = through if shaping.gain is None else through * shaping.gain.square()
    by_group = in_groups(through.expand(1, *matrix.shape[1:]), integers).sum(-1)[0]
    noise = scales_for(weights, integers).square() @ by_group / 12  # An error that is spread evenly over one step.
    if integers.inputs is Inputs.FP32:
        return noise
    shaped = shaping.of(rows)
    return noise + weights.square().sum(1) @ rounded_inputs(shaped, integers).sub_(shaped).square_().mean(0)
