"""The private torch API that only eager mode needs."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

without_modes = torch._C.DisableTorchFunction  # In this block a tensor reports its true dtype.
without_dispatch_modes = _disable_current_modes
with_subclasses = torch._C._EnableTorchFunction  # The compiler turns them off around its graphs.
backward_pass_number = torch._C._current_graph_task_id
push_function_mode = torch._C._push_on_torch_function_stack

_SELECTIVE_MODES = (torch.utils.checkpoint._CachingTorchDispatchMode, torch.utils.checkpoint._CachedTorchDispatchMode)


def is_in_selective_checkpoint() -> bool:
    """This is true both in the checkpoint's forward pass and in its recomputation."""
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    return has_modes and any(isinstance(mode, _SELECTIVE_MODES) for mode in _get_current_dispatch_mode_stack())


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends. What it raises comes out of `backward()`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def never_compiled() -> AbstractContextManager[Any]:
    """Compiled layers run as plain Python in this block. It does not import the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the function from the compiler, which after a graph break would trace whatever is called next."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


_GIVES_OBJECTS = torch.__version__ >= "2.13"


def can_give_real(values: tuple[Any, ...]) -> bool:
    """Whether a function that is constant while tracing can take these. An older compiler crashes on other objects."""
    return _GIVES_OBJECTS or all(
        value is None or isinstance(value, (torch.Tensor, int, float, str)) for value in values
    )


def object_with_id(address: int) -> Any:
    """An older compiler can pass on an object's `id`, but not the object. The caller must keep the object alive."""
    return ctypes.cast(address, ctypes.py_object).value


def drop_users_hooks(module: torch.nn.Module) -> None:
    """The hooks of torch and castplan stay, such as the one that computes the weight under `weight_norm`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if not str(getattr(hook, "__module__", "")).startswith(("torch.", "castplan.")):
                del hooks[key]


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the live dicts of the module's own parameters and of its children."""
    return module._parameters, module._modules
