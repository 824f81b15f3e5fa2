"""Keeps castplan's runs and the caller's thread-local torch state apart."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from castplan.base.errors import raise_if_from_device
from castplan.process._compat import autocast_disabled
from castplan.process.tf32 import true_fp32

SEED = 0

# Tracing sets flags and patches functions for the whole process, and the default generator is shared too.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """No gradients, no autocast, no TF32, no inference mode, and the CPU generator is put back afterwards.

    Other threads that call castplan wait for their turn.
    """
    with (
        _ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.no_grad(),
        autocast_disabled(),
        true_fp32(),
        torch.random.fork_rng(devices=[]),
    ):
        try:
            yield
        except Exception as error:
            raise_if_from_device(error)
            raise


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Give every run the same random numbers, so that a model that samples can be compared with itself."""
    with forked(device):
        torch.default_generator.manual_seed(SEED)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(SEED)
        elif device.type == "mps":
            torch.mps.manual_seed(SEED)
        yield


def forked(device: torch.device) -> AbstractContextManager[None]:
    """Puts back the generators of the CPU and of this device."""
    if device.type in ("cuda", "mps"):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])


SAME = 1e-3  # Two FP32 runs may differ by the order of their sums.
