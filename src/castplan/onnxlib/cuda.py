"""ONNX Runtime's CUDA provider. The worker reads this file too, so its imports are relative."""

from functools import cache

import onnxruntime

from ..base.errors import CastplanError
from ..base.onnx_providers import CUDA


@cache
def load_cuda_libraries() -> bool:
    """Tells whether this build has the provider. By itself it does not find the CUDA and cuDNN that pip installs."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    onnxruntime.preload_dlls()
    return True


def no_cuda_provider(device: str) -> CastplanError:
    return CastplanError(
        f"ONNX Runtime has no working CUDA provider for {device}. Install the build that has one, for your "
        "version of CUDA: pip uninstall onnxruntime && pip install onnxruntime-gpu"
    )
