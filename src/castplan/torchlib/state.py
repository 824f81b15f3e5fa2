"""Keeps castplan's runs and the caller's thread-local torch state apart."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from castplan.torchlib._compat import autocast_disabled

SEED = 0


@contextmanager
def isolated() -> Iterator[None]:
    """No gradients, no autocast, no inference mode, and the CPU generator is put back afterwards."""
    with torch.inference_mode(False), torch.no_grad(), autocast_disabled(), torch.random.fork_rng(devices=[]):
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
