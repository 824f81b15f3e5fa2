"""The private torch API that the kernels need."""

import torch

_onednn = torch.ops.mkldnn

if torch.backends.mkldnn.is_available():
    onednn_linear, onednn_convolution = _onednn._linear_pointwise, _onednn._convolution_pointwise
    reorder_matrix = _onednn._reorder_linear_weight
