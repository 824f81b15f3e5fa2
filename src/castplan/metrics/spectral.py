"""Sound, as its short-time spectrum. A tiny shift of phase is a large L2 error in a waveform, and cannot be heard."""

from typing import Any

import torch
from torch.nn import functional

_WINDOW = 1024
_BINS_IN_A_BAND, _FRAMES_IN_A_WINDOW = 16, 4
_SHORTEST = 2 * _WINDOW
_LOUDEST = 2.0  # Sound lies within ±1, give or take some clipping.


def is_waveform(leaf: Any) -> bool:
    """Whether this output is one or a few long rows of floats."""
    is_floats = isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dim() > 0
    return is_floats and leaf.shape[-1] >= _SHORTEST and all(size <= 2 for size in leaf.shape[1:-1])


def sounds_like_speech(leaf: Any) -> bool:
    return is_waveform(leaf) and leaf.abs().max() <= _LOUDEST and leaf.mean().abs() < leaf.std()


def magnitudes(sound: torch.Tensor) -> torch.Tensor:
    """The loudness of each band in each stretch of time. A single bin still depends on the phases of its neighbours."""
    window = torch.hann_window(_WINDOW, device=sound.device)
    spectrum = torch.stft(sound.float().reshape(-1, sound.shape[-1]), _WINDOW, window=window, return_complex=True)
    return functional.avg_pool2d(spectrum.abs().square(), (_BINS_IN_A_BAND, _FRAMES_IN_A_WINDOW), ceil_mode=True).sqrt()
