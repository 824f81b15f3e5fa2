"""The private torch API that the kernels need."""

from typing import Any

import torch

_onednn = torch.ops.mkldnn

if torch.backends.mkldnn.is_available():
    onednn_linear, onednn_convolution = _onednn._linear_pointwise, _onednn._convolution_pointwise
    reorder_matrix = _onednn._reorder_linear_weight
    int8_linear, prepack_int8 = torch.ops.onednn.qlinear_pointwise, torch.ops.onednn.qlinear_prepack


def call_on_pack(operator: Any, activation: Any, prepared: Any) -> Any:
    """An operator's Python wrapper searches its arguments for fake packs, which takes as long as a small layer."""
    is_real = type(activation) is torch.Tensor and type(prepared) is torch.ScriptObject
    return (operator._op if is_real else operator)(activation, prepared)
