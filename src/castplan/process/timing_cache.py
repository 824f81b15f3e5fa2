"""Keeps the times of small workloads on disk, by CPU and threads, so that each is measured once on a machine."""

import hashlib
import math
import os
import platform
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path

import msgspec
import torch

from castplan.base.errors import CastplanError
from castplan.base.files import replacing
from castplan.base.log import tolerating
from castplan.base.tools import cache_folder
from castplan.process.processor import first_core_described, usable_cores

_METHOD = 2  # It changes whenever the workloads or the way to time them do.


class _Entry(msgspec.Struct):
    key: str
    seconds: dict[str, float]


def remembered(key: object, names: Collection[str], measure: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
    """What `measure` gave for this key. An entry that is damaged, or was made elsewhere, is measured again."""
    whole_key = repr((_METHOD, this_machine(), key, sorted(names)))
    path = timings_folder() / f"{hashlib.sha256(whole_key.encode()).hexdigest()[:32]}.json"
    with tolerating(f"{path} holds no times.", OSError, msgspec.DecodeError):
        entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
        are_times = entry.seconds.keys() == set(names) and all(0 < time < math.inf for time in entry.seconds.values())
        if entry.key == whole_key and are_times:
            return entry.seconds
    seconds = dict(measure())
    with tolerating("The times cannot be kept, so they will be measured again.", OSError, CastplanError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.encode(_Entry(whole_key, seconds)))
    return seconds


def timings_folder() -> Path:
    return cache_folder() / "timings"


def this_machine() -> tuple[object, ...]:
    """The runtimes use every core that the process may, and torch as many as it was told to."""
    return _processor(), usable_cores(), torch.get_num_threads(), os.environ.get("ONEDNN_MAX_CPU_ISA")


@cache
def _processor() -> str:
    first = first_core_described().splitlines()
    lasting = [line for line in first if line.startswith(("model", "cpu family", "flags", "Features", "CPU part"))]
    return hashlib.sha256(repr((platform.machine(), platform.processor(), lasting)).encode()).hexdigest()[:16]
