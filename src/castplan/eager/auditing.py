"""`audit`: watches which dtypes really reach the kernels."""

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.base.errors import CastplanError
from castplan.contracts.operators import contract_of
from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import LOW, floats_in
from castplan.eager.findings import OUTSIDE, Activity, Audit, Finding, dtype_name
from castplan.kernels.registry import work_of
from castplan.models.calls import op_name, running_modules
from castplan.models.python_model import is_torch_file
from castplan.process import _compat
from castplan.programs.program import Call

_TORCH_LIBRARIES = "aten prim prims quantized mkldnn profiler higher_order c10d _c10d_functional fsdp".split()
_CASTS = ("aten::float", "aten::to", "aten::type", "aten::type_as", "aten::half", "aten::bfloat16")
_CASTPLAN = str(Path(__file__).parent.parent)
_is_torch_file = cache(is_torch_file)


@contextmanager
def audit(model: nn.Module) -> Iterator[Audit]:
    """Record what the model runs in this block, forward and backward. Print the result afterwards.

    Every result is searched for infinities, so the model runs several times slower.

    In a TorchScript or converted module, an op counts for the module whose weight it reads.

    Yields:
        A record with:
        - `low_share` and `casts`: the share of heavy FLOPs that ran low or on packed weights, and the number of
          casts.
        - `modules[path]`: its own `dtypes`, `heavy_dtypes`, `flops`, `low_flops` and `casts`.
        - `first_nonfinite`: the `module`, `op`, `phase` and `source` of the first inf or NaN, masks apart.
        - `undone_floats`: the ops that cast a `.float()` back down.
        - `mixed_dtypes`: the custom operators that got several dtypes and have no contract.
    """
    if not isinstance(model, nn.Module):
        raise CastplanError(f"audit takes an nn.Module or a TorchScript module, not {type(model).__name__}.")
    kernels = _Kernels(model)
    with _Calls(kernels), kernels:
        yield kernels.audit


class _Kernels(_compat.TorchDispatchMode):
    """Sits below autocast and autograd, and below the TorchScript interpreter too."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.audit = Audit()
        self.python_call = ""  # The torch function that is running. It is empty in TorchScript and in backward.
        self._paths = {module: path for path, module in model.named_modules()}
        self._forward_places: dict[int, tuple[str, str]] = {}  # By the number of the autograd node.
        self._owners: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary(
            {
                weight.untyped_storage(): name.rpartition(".")[0]
                for name, weight in model.named_parameters()
                if _has_plain_floats(weight)
            }
        )
        self._widened: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _compat.operator_name(function)
        if name is None:  # It is cond or while_loop.
            return function(*(self._watching(arg) if callable(arg) else arg for arg in args), **kwargs)
        if name.startswith("aten::") and _compat.has_kernel(function, "CompositeImplicitAutograd"):
            with self:  # Inference mode leaves these whole.
                return function.decompose(*args, **kwargs)

        inputs = floats_in((args, kwargs))
        self.check_dtypes(name, inputs)
        is_view = function.is_view
        searches = self.audit.first_nonfinite is None and not is_view and "empty" not in name
        given = (
            _worst(_compat.pytree.tree_leaves((args, kwargs))) if searches else 0
        )  # This must precede any write in place.
        result = function(*args, **kwargs)
        outputs = floats_in(result)
        if not (inputs or outputs):
            return result

        path = self._place(inputs)[0]
        if name == "aten::_to_copy" and inputs and outputs and inputs[0].dtype != outputs[0].dtype:
            self._activity(path).casts[inputs[0].dtype, outputs[0].dtype] += 1
            self._follow_cast(inputs[0], outputs[0])
            if (owner := self._owner_of(inputs[0])) and _has_plain_floats(outputs[0]):
                self._owners[outputs[0].untyped_storage()] = owner
        elif inputs and not is_view:
            _count(self._activity(path), inputs, *work_of(name, Call(function, args, kwargs, result)))
        if searches and (made := _worst(outputs)) > given:
            what = f"made the first {'NaN' if made == 2 else 'inf'}, in {dtype_name(outputs[0].dtype)}."
            self.audit.first_nonfinite = self._finding(name, what, inputs)
        return result

    def check_dtypes(self, name: str, inputs: list[torch.Tensor]) -> None:
        dtypes = sorted({dtype_name(tensor.dtype) for tensor in inputs})
        if len(dtypes) > 1 and name.partition("::")[0] not in _TORCH_LIBRARIES and not contract_of(name):
            text = f'got mixed dtypes: {" and ".join(dtypes)}. Say what it accepts with op_contract("{name}", ...).'
            self._note(self.audit.mixed_dtypes, self._finding(name, text))

    def note_widened(self, tensor: torch.Tensor) -> None:
        if _has_plain_floats(tensor):
            self._widened[tensor.untyped_storage()] = _source()

    def _follow_cast(self, before: torch.Tensor, after: torch.Tensor) -> None:
        if _compat.running_autograd_node() or not _has_plain_floats(before):
            return
        if not self.python_call and before.dtype in LOW and after.dtype == torch.float32:
            self.note_widened(after)
        elif after.dtype in LOW and self.python_call not in _CASTS and before.untyped_storage() in self._widened:
            text = (
                f"cast the result of .float() at {self._widened[before.untyped_storage()]} back to "
                f"{dtype_name(after.dtype)}. Autocast undoes a cast: use keep_fp32 or a contract."
            )
            self._note(self.audit.undone_floats, self._finding(self.python_call or "TorchScript", text))

    def _watching(self, branch: Any) -> Any:
        def run(*args: Any) -> Any:
            with self:
                return branch(*args)

        return run

    def _owner_of(self, tensor: torch.Tensor) -> str:
        return self._owners.get(tensor.untyped_storage(), "") if _has_plain_floats(tensor) else ""

    def _place(self, inputs: Sequence[torch.Tensor]) -> tuple[str, str]:
        """The module and the source line. In backward they are those of the forward op."""
        path = next((self._paths[module] for module in running_modules() if module in self._paths), OUTSIDE)
        # TorchScript and converted modules call no children, so only an op's weights tell its module.
        owners = (owner for owner in map(self._owner_of, inputs) if owner and owner.startswith(f"{path}.".lstrip(".")))
        path = next(owners, path)
        if node := _compat.running_autograd_node():
            known = self._forward_places.get(_compat.sequence_number_of(node), (OUTSIDE, ""))
            return known if path == OUTSIDE else (path, _source())  # A checkpoint runs the forward again.
        place = path, _source()
        self._forward_places.setdefault(_compat.next_sequence_number() - 1, place)
        return place

    def _activity(self, path: str) -> Activity:
        return self.audit.modules.setdefault(path, Activity())

    def _finding(self, op: str, text: str, inputs: Sequence[torch.Tensor] = ()) -> Finding:
        path, source = self._place(inputs)
        return Finding(path, op, "backward" if _compat.running_autograd_node() else "forward", source, text)

    @staticmethod
    def _note(findings: list[Finding], finding: Finding) -> None:
        if finding not in findings:
            findings.append(finding)


class _Calls(TorchFunctionMode):
    """Sees what never reaches a kernel: a `.float()` that changes nothing, and a catch-all C++ operator."""

    def __init__(self, kernels: _Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, kernels = kwargs or {}, op_name(function), self.kernels
        if not name.startswith("aten::") and _compat.is_catch_all(function):
            kernels.check_dtypes(name, floats_in((args, kwargs)))
        outer, kernels.python_call = kernels.python_call, name
        try:
            result = function(*args, **kwargs)
        finally:
            kernels.python_call = outer
        is_widening = name in _CASTS and isinstance(result, torch.Tensor) and result.dtype == torch.float32
        is_asked = is_widening and (name == "aten::float" or result is not args[0])
        if is_asked and _compat.autocast_is_on() and not is_inside_region() and not _is_own_call():
            kernels.note_widened(result)
        return result


def _count(activity: Activity, inputs: list[torch.Tensor], flops: int, is_low: bool) -> None:
    dtypes = {tensor.dtype for tensor in inputs if tensor.dim()} or {inputs[0].dtype}  # A scalar sets no precision.
    activity.dtypes |= dtypes
    if flops:
        activity.heavy_dtypes.add(inputs[0].dtype)
        activity.flops += flops
        activity.low_flops += flops if is_low else 0


def _worst(values: list[Any]) -> int:
    """2 for a NaN, 1 for an infinity, otherwise 0. An op that is given an infinity, as a mask is, did not make it."""
    worst = 0
    for value in values:
        if isinstance(value, float):
            worst = max(worst, 2 * math.isnan(value), math.isinf(value))
        elif _has_plain_floats(value) and not value.isfinite().all():
            worst = max(worst, 2 if value.isnan().any() else 1)
    return worst


def _has_plain_floats(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
    return is_plain and not value.is_meta and (value.is_floating_point() or value.is_complex())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename != __file__ and not _is_torch_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _is_own_call() -> bool:
    return next(_callers()).f_code.co_filename.startswith(_CASTPLAN)


def _source() -> str:
    frames = (frame for frame in _callers() if not frame.f_code.co_filename.startswith(_CASTPLAN))
    return next((f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in frames), "")
