"""Keeps what a format built for a module that was tuned on files, since building it again would take most of `save`."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from castplan.backends.writing.job import Job
from castplan.weights.store import writes_to

T = TypeVar("T")

# An ONNX graph shares its module's weights, and a package waits on disk. Each goes when the module does.
_BUILT: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


def built_once(job: Job[Any], build: Callable[[Job[Any]], T]) -> T:
    """What `build` gives, which the caller must not change. A tuned result has only one format to build."""
    module = job.source.module
    if job.plan.policy.goal.format is None or job.source.is_stateful:
        return build(job)
    key = job.device, writes_to(module)
    if module not in _BUILT or _BUILT[module][0] != key:
        _BUILT[module] = key, build(job)
    return _BUILT[module][1]
