"""The errors a user can cause, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable, Sequence

from .characters import printable


class CastplanError(Exception):
    """Bad input or an impossible request. The message names the cause and the way out."""

    def __init__(self, *args: object, batch: int | None = None) -> None:
        super().__init__(*args)
        self.batch = batch  # The batch that the error is about, if any, counted from 1.

    def __str__(self) -> str:
        """Later lines are indented, so that a line break in a name cannot start a line like one of castplan's own."""
        return re.sub(r"\n(?!  )", "\n  ", printable(super().__str__()))


class ToleranceError(CastplanError):
    """The result is further from FP32 than the tolerance allows."""


class CaptureError(CastplanError):
    """A frontend cannot express the model. Another may."""


class DeviceError(CastplanError):
    """The device is out of memory, or has stopped. Nothing that castplan would try next can be trusted."""


_OUT_OF_MEMORY = ("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "out of memory", "can't allocate memory")


def raise_if_from_device(error: BaseException | None) -> None:
    """Looks through the causes too, since a failure is often wrapped before it is judged."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, DeviceError):
            raise error
        is_full = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY)
        if is_full or type(error).__name__ == "OutOfMemoryError":
            raise DeviceError(
                f"The device ran out of memory ({summary(error)}). Converting holds the FP32 weights and a low copy, "
                "and tries batches of 2 where a sample has 1. Give smaller batches, or convert on a larger device."
            ) from error
        if isinstance(error, RuntimeError) and "device-side assert" in str(error):
            raise DeviceError(
                "A kernel's assertion failed on the GPU, which runs nothing more in this process. Start a new one, "
                "and convert on the CPU, where the cause is named. save(device=...) still writes for the GPU."
            ) from error
        error = error.__cause__ or error.__context__


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence that suggests near matches, with a leading space; empty if there are none."""
    near = difflib.get_close_matches(wrong, sorted(set(known)), n=3, cutoff=0.6)
    return " Did you mean " + " or ".join(f'"{name}"' for name in near) + "?" if near else ""


def first_few(names: Sequence[str], most: int = 3) -> str:
    """A list that stays short: "a, b, c and 4 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def summary(error: BaseException) -> str:
    """The first line of someone else's exception, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):  # Such a line only announces the cause.
        lines[0] += f" {lines[1].strip()}"
    return f"{type(error).__name__}: {lines[0].rstrip('. ')}" if lines else type(error).__name__


def cause_of(error: Exception) -> str:
    """Like `summary`, but also for TorchScript, which puts its own traceback first and the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(". ") if "TorchScript interpreter" in str(error) else summary(error)


def figure(number: float) -> str:
    """Two digits with a short exponent: 1.6e5, 3.0e-4."""
    mantissa, _, exponent = f"{number:.1e}".partition("e")
    if not exponent:
        return mantissa
    return f"{mantissa}e{int(exponent)}" if number else "0"
