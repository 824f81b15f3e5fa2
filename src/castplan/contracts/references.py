"""A kernel's twin in plain torch: it stands in where the kernel cannot run, and is checked where it can."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from castplan.base.errors import CastplanError, figure, summary
from castplan.base.log import caught
from castplan.contracts.terms import floats_in, map_floats
from castplan.process._compat import pytree
from castplan.process.readable import has_readable_values
from castplan.process.state import SAME

_ROUNDINGS = 8  # In a low dtype, a kernel and its reference may differ by this many steps.


class WrongReferenceError(CastplanError):
    """A reference does not compute what its kernel does."""


class _Thread(threading.local):
    checked: set[str] | None = None


_thread = _Thread()
declared: "weakref.WeakSet[Reference]" = weakref.WeakSet()


@contextmanager
def checking_references() -> Iterator[set[str]]:
    """Every kernel that runs in this block is compared with its reference. Yields their names."""
    before = _thread.checked
    _thread.checked = set() if before is None else before
    try:
        yield _thread.checked
    finally:
        _thread.checked = before


class Reference:
    def __init__(self, function: Callable[..., Any], kernel_name: str) -> None:
        if not callable(function):
            raise CastplanError(
                f"The reference of {kernel_name} must be a function with the same arguments, not {function!r}."
            )
        self.function, self._name = function, kernel_name
        self._runs_on: dict[str, bool] = {}
        declared.add(self)

    def run(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the kernel, or the reference on a kind of device where the kernel has never worked."""
        device = next((tensor.device.type for tensor in floats_in((args, kwargs))), "cpu")
        untouched = None if _thread.checked is None else map_floats(torch.clone, (args, kwargs))
        copies = [] if self._runs_on.get(device) else _with_copies((args, kwargs))
        try:
            result = kernel(*args, **kwargs)
        except Exception as failure:  # The kernel is the user's code.
            if self._runs_on.get(device) or isinstance(failure, torch.OutOfMemoryError | CastplanError):
                raise
            if not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in copies):
                raise CastplanError(
                    f"{self._name} failed on {device} ({summary(failure)}) after it had written to its arguments, so "
                    "its reference cannot take over. Make the kernel check what it needs before it writes."
                ) from failure
            caught("%s does not run on %s, so its reference runs instead.", self._name, device)
            result = self.function(*args, **kwargs)
            if device not in self._runs_on:
                self._runs_on[device] = False
                warnings.warn(
                    f"{self._name} does not run on {device} ({summary(failure)}), so its reference runs instead, "
                    "unchecked.",
                    stacklevel=2,
                )
            return result
        self._runs_on[device] = True
        if untouched and _thread.checked is not None:
            _thread.checked.add(self._name)
            self._check((result, floats_in((args, kwargs))), *untouched)
        return result

    def _check(self, expected: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The arguments are compared too, since a kernel may write to them."""
        remedy = "Correct the reference, so that it takes the kernel's arguments and gives the kernel's results."
        try:
            actual = self.function(*args, **kwargs), floats_in((args, kwargs))
        except Exception as error:  # The reference is the user's code.
            raise WrongReferenceError(f"The reference of {self._name} fails: {summary(error)}. {remedy}") from error
        wanted, got = pytree.tree_leaves(expected), pytree.tree_leaves(actual)
        problems = map(_difference, wanted, got) if len(wanted) == len(got) else ["the number of results differs"]
        if problem := next(filter(None, problems), None):
            raise WrongReferenceError(f"The reference of {self._name} disagrees with the kernel: {problem}. {remedy}")


def _with_copies(arguments: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A kernel may write through a pointer, which only the values show."""
    tensors = [leaf.detach() for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return [(tensor, tensor.clone()) for tensor in tensors if has_readable_values(tensor)]


def _difference(wanted: Any, got: Any) -> str | None:
    if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
        return None if type(wanted) is type(got) and wanted == got else f"it gives {got!r} for {wanted!r}"
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return f"it gives {got.dtype} of shape {tuple(got.shape)} for {wanted.dtype} of shape {tuple(wanted.shape)}"
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return None if torch.equal(wanted, got) else "its integer results differ"
    limit = max(SAME, _ROUNDINGS * torch.finfo(wanted.dtype).eps)
    wanted, got = (side.detach().cpu().to(torch.promote_types(side.dtype, torch.float64)) for side in (wanted, got))
    differs = (wanted != got) & ~(wanted.isnan() & got.isnan())
    error = float((wanted - got)[differs].norm() / wanted[wanted.isfinite()].norm()) if differs.any() else 0.0
    return None if error <= limit else f"the relative error is {figure(error)}"
