"""A model whose weights are in bfloat16 or float16. Its reference is the same weights in FP32."""

from collections.abc import Sequence

import torch
from torch import nn

from castplan.base.errors import CastplanError, summary
from castplan.contracts.terms import LOW
from castplan.fx.methods import ConvertedMethods
from castplan.fx.module import ConvertedModule
from castplan.inputs.samples import Batch
from castplan.inputs.spool import Mapped
from castplan.models.python_model import copy_of
from castplan.models.snapshots import Snapshot
from castplan.process.mapping import Mapper
from castplan.weights.store import main_dtype

NOTE = (
    "The model's weights are in {}, so the reference is a copy of it in FP32. The result gives FP32 outputs. The "
    "module takes inputs of any float dtype, and a saved file takes FP32."
)


def is_low(model: object) -> bool:
    """Whether the weights are mostly in half precision. A model that already follows a plan does not count."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return False
    is_planned = any(isinstance(module, ConvertedModule | ConvertedMethods) for module in model.modules())
    is_plain = all(type(weight) is nn.Parameter for weight in model.parameters())
    return is_plain and not is_planned and main_dtype(model.parameters()) in LOW


def in_fp32(model: nn.Module) -> nn.Module:
    mapper = Mapper(sum(4 * weight.numel() for weight in model.parameters()))

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        wide = mapper.kept(tensor.detach().float())
        return nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide

    try:
        return copy_of(model, {tensor: widened(tensor) for tensor in Snapshot(model).tensors if tensor.dtype in LOW})
    except (RuntimeError, TypeError) as error:
        raise CastplanError(
            f"The model is in half precision, and cannot be copied to FP32 ({summary(error)}). Call model.float()."
        ) from error


def batch_in_fp32(batch: Batch) -> Batch:
    return batch.map_once_each(lambda tensor: tensor.float() if tensor.dtype in LOW else tensor)


def batches_in_fp32(batches: Sequence[Batch]) -> Sequence[Batch]:
    return Mapped(batch_in_fp32, batches)
