"""The private torch API that more than one part of castplan needs."""

import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from castplan.base.log import caught

__all__ = [
    "TorchDispatchMode",
    "autocast_disabled",
    "autocast_is_on",
    "defining_module",
    "is_fake",
    "leaves_with_paths",
    "pytree",
]

autocast_disabled = torch._C._DisableAutocast
plain_tensors = torch._C.DisableTorchFunctionSubclass
not_compiled = torch._disable_dynamo  # Unlike torch.compiler.disable, it imports the compiler only when called.
next_sequence_number = torch._C._autograd._get_sequence_nr
running_autograd_node = torch._C._current_autograd_node

MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
own_parameters = attrgetter("_parameters")
has_function_mode = torch._C._is_torch_function_mode_enabled
MODULE_CHILDREN = "_modules"  # Unlike `named_children`, it lists a shared module under each of its names.
MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_CAST = "_apply"  # The method that `.to()` and `.half()` call.
MODULE_REPLICATE = "_replicate_for_data_parallel"
# The attributes in which torch.compile and activation checkpointing keep the module that they wrap.
MODULE_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def autocast_is_on() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # The first leaves MPS out.


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. It need not exist before."""
    existed, before = hasattr(owner, name), getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if existed:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


@contextmanager
def leaving_no_buffer_hooks() -> Iterator[None]:
    """An export that fails leaves a hook on every module of the process, which `torch.compile` then refuses."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            del hooks[key]


def defining_module(operator: str) -> str | None:
    """The Python module that registered `library::name` with `torch.library`, if that is known."""
    definition = torch._library.custom_ops.OPDEFS.get(operator)
    return definition._init_fn.__module__ if definition else None


def leaves_with_paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[Any, Any]]:
    try:
        return pytree.tree_leaves_with_path(tree, is_leaf)
    except ValueError:
        caught("A class was registered without names for its children, so its leaves are numbered.")
        leaves = pytree.tree_leaves(tree, is_leaf)
        return [((pytree.SequenceKey(index),), leaf) for index, leaf in enumerate(leaves)]


def version_of(tensor: torch.Tensor) -> int:
    """Grows with every change in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def sequence_number_of(autograd_node: Any) -> int:
    return autograd_node._sequence_nr()


def constant_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile runs it while it traces, and leaves it out of the graph. This does not import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_called_by_tracer() -> bool:
    """For a function that is constant while tracing. In torch 2.11, `is_compiling` is false there."""
    if torch.compiler.is_compiling():
        return True
    return getattr(import_module("torch._dynamo.symbolic_convert").tls, "current_tx", None) is not None


def graph_being_traced() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


@constant_while_tracing
def compile_backward_without_autocast() -> None:
    """By default torch.compile traces backward under the forward's autocast, which would undo every FP32 region.

    Without it, backward has the dtypes that eager mode gives when it is called outside the autocast block.
    """
    config = import_module("torch._functorch.config")
    if config.backward_pass_autocast == "same_as_forward":
        config.backward_pass_autocast = "off"  # type: ignore[attr-defined]


def operator_name(function: object) -> str | None:
    """`library::name`, if this is a registered operator."""
    if isinstance(function, torch._ops.OpOverload):
        return function._schema.name
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name
    return function._qualname if isinstance(function, torch.library.CustomOpDef) else None


def operator_names() -> list[str]:
    return [name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()]


def schema_of_operator(overload: Any) -> Any:
    return overload._schema


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_catch_all(operator: Any) -> bool:
    """True if the operator runs as if it were a plain function, so that no dispatch mode sees it."""
    is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
    overloads = [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
    return all(has_kernel(overload, "CompositeImplicitAutograd") for overload in overloads)


def has_own_fake_kernel(overload: Any) -> bool:
    """A catch-all C++ kernel passes for a fake one, and then reads memory that is not there."""
    serves_all_devices = has_kernel(overload, "CompositeExplicitAutograd") and not has_kernel(overload, "Meta")
    return not (is_catch_all(overload) or serves_all_devices) and torch._library.utils.has_fake_kernel(overload)


def override_kernel(library: torch.library.Library, overload: Any, key: str, kernel: Callable[..., Any]) -> None:
    """The kernel is called with the dispatch keys, then the arguments."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is being overridden.
        library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def call_backend(overload: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Go on from the BackendSelect key."""
    return overload.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


@cache
def body_of(function: Any) -> Callable[..., Any]:
    """A Python function of torch that does not first hand itself to the active mode, which so sees its ops."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def wrap_checkpointed_functions(wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Pass every function that `torch.utils.checkpoint` is given through `wrap`. Returns the undoing."""
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name = f"{name}_impl" if hasattr(module, f"{name}_impl") else name  # torch 2.14 renamed it.
    reentrant, generator = module.CheckpointFunction, getattr(module, name)
    apply = reentrant.apply
    reentrant.apply = staticmethod(lambda function, *args: apply(wrap(function), *args))
    setattr(module, name, lambda fn, *args, **kwargs: generator(wrap(fn), *args, **kwargs))

    def undo() -> None:
        del reentrant.apply
        setattr(module, name, generator)

    return undo


def route_opaque_calls(run: Callable[[Any, Any, Any], Any]) -> Callable[[], None]:
    """Make calls of TorchScript functions and of users' autograd Functions through `run`. Returns the undoing."""
    base: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` goes on to this class's.
    script: Any = torch.jit.ScriptFunction
    call = vars(script)["__call__"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        function = super(base, cls).apply
        return function(*args, **kwargs) if cls.__module__.startswith("torch.") else run(function, args, kwargs)

    base.apply = classmethod(apply)
    script.__call__ = lambda function, *args, **kwargs: run(call.__get__(function), args, kwargs)

    def undo() -> None:
        del base.apply
        script.__call__ = call

    return undo


def modules_and_weights(model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Several times faster than `modules()` and `parameters()`, which spell every name. A tied weight repeats."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules, [weight for module in modules for weight in module._parameters.values() if weight is not None]


def has_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )


def is_higher_order(function: object) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def is_view_operator(name: str) -> bool:
    """Whether ATen's operator of this name may give a view of its input."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    aliases = [schema.arguments[0].alias_info for schema in schemas if schema.arguments]
    return any(alias and not alias.is_write for alias in aliases)


def recurrent_weights_of(layer: torch.nn.RNNBase) -> list[Any]:
    """In the order in which its op takes them. One that the model's code has removed is None."""
    return [getattr(layer, name, None) for name in layer._flat_weights_names]


def flatten_for_cudnn(weights: list[torch.Tensor], each_layer: int, inputs: int, mode: str, *sizes: Any) -> None:
    """What `nn.RNNBase.flatten_parameters` does. Each weight becomes a view of one new block."""
    number = import_module("torch.backends.cudnn.rnn").get_cudnn_mode(mode)
    with torch.cuda.device_of(weights[0]), torch.no_grad():
        torch._cudnn_rnn_flatten_weight(weights, each_layer, inputs, number, *sizes)


def frozen_weights() -> Any:
    """While this holds, Inductor treats weights as constants, which lets it pack them."""
    return import_module("torch._inductor.config").patch(freezing=True)


def owner_of(root: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    """The module that holds this dotted name, and the name's last part. Modules on the way are made if need be."""
    *parents, name = path.split(".")
    owner: Any = root
    for parent in parents:  # `add_module` would refuse a name that is also one of a module's own attributes.
        owner = owner._modules.setdefault(parent, torch.nn.Module())
    return owner, name


def registries_of(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes in which a module keeps its weights and children. Two modules that share them hold the same."""
    return {name: vars(module)[name] for name in (*MODULE_REGISTRIES, "_non_persistent_buffers_set")}


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares its memory. The storage object that is made to ask counts as one user."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2
