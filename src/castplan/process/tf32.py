"""Makes FP32 mean FP32. The worker reads this file too, so it imports nothing of castplan's."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_BACKENDS: Any = torch.backends
# The parents come first. They count too, because torch.export leaves cuDNN's own switches following them.
_SWITCHES = (
    _BACKENDS,
    _BACKENDS.cudnn,
    _BACKENDS.cuda.matmul,
    _BACKENDS.mkldnn.matmul,
    _BACKENDS.cudnn.conv,
    _BACKENDS.cudnn.rnn,
    _BACKENDS.mkldnn.conv,
    _BACKENDS.mkldnn.rnn,
)
# Each value of the older switch for matmuls, with what it sets the newer ones of CUDA and oneDNN to.
_MATMUL_LEVELS = {"highest": ("ieee", "ieee"), "high": ("tf32", "tf32"), "medium": ("tf32", "bf16")}
_SUMS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_fp16_accumulation")

GPU_NOTE = (
    "FP32 ops were judged with TF32 off. cuDNN uses it by default, and a torch file or a TorchScript module cannot "
    "turn it off. Where you run one, set torch.backends.cudnn.allow_tf32 = False, and leave it off for matmuls."
)


class _Holders:
    """The switches are the whole process's, so they stay off until the last thread that needs that is done."""

    def __init__(self) -> None:
        self._lock, self._count, self._undo = threading.Lock(), 0, ExitStack()
        self._is_off = False

    def acquire(self, always: bool) -> bool:
        """Tells whether an earlier holder had turned the switches off."""
        with self._lock:
            was_off = self._is_off
            if not was_off and (always or _rounds_fp32()):
                self._undo.enter_context(_switched_off())
                self._is_off = True
            self._count += 1
            return was_off

    def __enter__(self) -> None:
        self.acquire(always=False)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._count -= 1
            if self._is_off and not self._count:
                self._is_off = False
                self._undo.close()


# For one call of a result. It sets nothing unless some switch would round.
fp32_while_serving = _Holders()


@contextmanager
def true_fp32() -> Iterator[None]:
    """cuDNN rounds FP32 operands to TF32 by default. Users turn that on for matmuls, or bfloat16 on a CPU."""
    was_off = fp32_while_serving.acquire(always=True)
    try:
        with _switched_off() if was_off else nullcontext():  # The user's code may have set a switch since.
            yield
    finally:
        fp32_while_serving.__exit__()


def _rounds_fp32() -> bool:
    """Each call of a result asks, and `torch.backends` takes ten times as long to say."""
    precision_of = torch._C._get_fp32_precision_getter
    for backend in ("mkldnn", "cuda") if torch.cuda.is_initialized() else ("mkldnn",):
        for op in ("matmul", "conv", "rnn"):
            if precision_of(backend, op) not in ("none", "ieee"):
                return True
    return False


@contextmanager
def _switched_off() -> Iterator[None]:
    """Torch has two interfaces to these switches, and refuses to read the older one where they disagree."""
    newer = [switch.fp32_precision for switch in _SWITCHES]
    level, cudnn_allowed = _older_switches()
    try:
        torch.set_float32_matmul_precision("highest")
        _BACKENDS.cudnn.allow_tf32 = False
        for switch in _SWITCHES:
            switch.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        _BACKENDS.cudnn.allow_tf32 = cudnn_allowed
        for switch, value in zip(_SWITCHES, newer, strict=True):
            switch.fp32_precision = "none"  # It then follows its parent, as it may have before.
            if switch.fp32_precision != value:
                switch.fp32_precision = value


def _older_switches() -> tuple[str, bool]:
    """Each is read by setting the newer ones until they agree with it."""
    level, cudnn_allowed = "highest", True
    for values in _MATMUL_LEVELS.values():
        _BACKENDS.cuda.matmul.fp32_precision, _BACKENDS.mkldnn.matmul.fp32_precision = values
        with suppress(RuntimeError):
            level = torch.get_float32_matmul_precision()
            break
    _BACKENDS.cudnn.conv.fp32_precision = _BACKENDS.cudnn.rnn.fp32_precision = "ieee"
    with suppress(RuntimeError):
        cudnn_allowed = _BACKENDS.cudnn.allow_tf32
    return level, cudnn_allowed


def cublas_settings() -> dict[str, bool]:
    """How cuBLAS may sum low products. A plan is measured with the user's own, so a worker is given them."""
    return {name: getattr(_BACKENDS.cuda.matmul, name) for name in _SUMS}


def use_cublas_settings(settings: dict[str, bool]) -> None:
    for name, value in settings.items():
        setattr(_BACKENDS.cuda.matmul, name, value)
