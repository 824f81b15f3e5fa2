"""Keeps castplan's runs and the caller's thread-local torch state apart."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from castplan.torchlib._compat import autocast_disabled

SEED = 0

# Tracing sets flags and patches functions for the whole process, and the default generator is shared too.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """No gradients, no autocast, no inference mode, and the CPU generator is put back afterwards.

    Other threads that call castplan wait for their turn.
    """
    with (
        _ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.no_grad(),
        autocast_disabled(),
        torch.random.fork_rng(devices=[]),
    ):
        yield


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Give every run the same random numbers, so that a model that samples can be compared with itself."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(SEED)
        yield


SAME = 1e-3  # Two FP32 runs may differ by the order of their sums.
