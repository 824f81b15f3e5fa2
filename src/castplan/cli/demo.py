"""`castplan demo`: a small model that breaks in half precision for an everyday reason."""

import math
import sys
import tempfile
import warnings
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path

import torch
from torch import nn

from castplan.api.conversion import convert
from castplan.base.errors import figure
from castplan.base.progress import Progress
from castplan.inputs.samples import Batch
from castplan.report.comparison import Option, measure, render, stock_options

_RATE = 8000
_NOTES = 12
_WIDTH = 1536
_STEPS = 100
_ROWS, _BATCHES = 128, 4
_HAS_TORCHSCRIPT = sys.version_info < (3, 14)  # Torch does not support it from there on.
_TIGHTER = 1e-4  # A result for this tolerance shows what less error costs.
_FILE = "castplan's file"


class NoteRecogniser(nn.Module):
    """Names the note in raw 16-bit sound. The power of a loud note is far above float16's 65504."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Linear(256, 64, bias=False)
        self.norm = nn.LayerNorm(64)
        layers = nn.Linear(64, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _NOTES)
        self.head = nn.Sequential(*layers)

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        frames = sound.unflatten(-1, (-1, 256))
        power = self.filters(frames).square().mean(dim=1)
        return self.head(self.norm(power.log1p()))


def _recordings(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    notes = torch.randint(_NOTES, (count,))
    pitch = 440 * 2 ** (notes[:, None] / 12)
    phase = 2 * math.pi * (pitch * torch.arange(1024) / _RATE + torch.rand(count, 1))
    loudness = 100 + 900 * torch.rand(count, 1)
    return (loudness * (phase.sin() + 0.5 * torch.randn(count, 1024))).round(), notes


def _trained() -> nn.Module:
    model = NoteRecogniser()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    with Progress().stage("Training", _STEPS) as advance:
        for _ in range(_STEPS):
            sound, notes = _recordings(64)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(sound), notes).backward()
            optimizer.step()
            advance()
    return model.eval()


def run() -> None:
    torch.manual_seed(0)
    print("Training a model that names the musical note in raw 16-bit sound.\n")
    model = _trained()
    samples = [_recordings(_ROWS)[0] for _ in range(_BATCHES)]
    result = convert(model, samples, target="native" if _HAS_TORCHSCRIPT else "generic")
    print(result.report)
    with redirect_stderr(StringIO()):  # The last lines below say how to load it.
        saved = result.save(
            Path(tempfile.mkdtemp(prefix="castplan-demo-"), "notes.pt" if _HAS_TORCHSCRIPT else "notes.pt2")
        )

    def wrong_notes(expected: torch.Tensor, scores: torch.Tensor) -> float:
        return (scores.argmax(-1).ne(expected.argmax(-1)) | scores.isnan().any(-1)).float().mean().item()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch calls TorchScript deprecated.
        loaded = torch.jit.load(saved.path) if _HAS_TORCHSCRIPT else torch.export.load(saved.path).module()
        options = stock_options(model, [torch.float16]) | {_FILE: Option(loaded)}
    tighter = result.at(tolerance=_TIGHTER)
    options[f"castplan at {figure(_TIGHTER)}"] = Option(tighter.module)
    unseen = [Batch((_recordings(_ROWS)[0],), {}) for _ in range(_BATCHES)]
    rows = measure(options, unseen, {"error": "l2", "notes changed": wrong_notes}, seconds=1)
    # A module hides its packed weights.
    own = rows[-2] = replace(rows[-2], weight_bytes=saved.path.stat().st_size)
    rows[-1] = replace(rows[-1], weight_bytes=tighter.report.weight_bytes)
    print(f"\nOn {_ROWS * len(unseen)} new recordings, measured just now:\n")
    print(render(rows, percentages=["notes changed"]))
    print(
        f"\nThe file has an error of {figure(own.errors['error'])}, and {own.speedups[1]:.2f} times the "
        "speed of FP32. It needs neither castplan nor the model's code:\n"
        f"\n    model = torch.jit.load({str(saved.path)!r})"
    )
