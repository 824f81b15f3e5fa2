"""Loads a large checkpoint that is stored in half precision as FP32, with one weight in memory at a time."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from castplan.base.room import check_disk
from castplan.base.scratch import needing_temporary_room
from castplan.models.checkpoints import Checkpoint
from castplan.process.mapping import Mapper, is_large

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LOW = ("F16", "BF16")


@needing_temporary_room()
def widened_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor] | None:
    """The FP32 weights in mapped files. None for a small checkpoint, or an FP32 one, which transformers maps itself."""
    shards: list[Any] = [safe_open(file, "pt") for file in _files_of(checkpoint)]
    slices = [shard.get_slice(name) for shard in shards for name in shard.keys()]  # noqa: SIM118
    fp32_bytes = sum(4 * math.prod(weight.get_shape()) for weight in slices if weight.get_dtype() in _LOW)
    if not is_large(fp32_bytes):
        return None
    check_disk(fp32_bytes, "The model's weights in FP32")
    mapper = Mapper(fp32_bytes)
    stored = ((name, shard.get_tensor(name)) for shard in shards for name in shard.keys())  # noqa: SIM118
    return {name: mapper.kept(weight.float()) if weight.is_floating_point() else weight for name, weight in stored}


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    if single := checkpoint.file(_SINGLE):
        return [single]
    index = checkpoint.file(_INDEX)
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    files = list(filter(None, map(checkpoint.file, names)))
    return files if len(files) == len(names) else []  # transformers names a shard that is missing.
