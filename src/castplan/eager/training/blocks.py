"""`autocast` and `attach`: the two ways to train with a plan."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.contracts.terms import LOW
from castplan.core.plan import Plan
from castplan.eager.fitting import fitted
from castplan.eager.training.by_rules import under_rules
from castplan.eager.training.following import Block, Following, followed, is_attached
from castplan.eager.training.orders import Orders, orders_for
from castplan.eager.training.other_weights import FirstCall
from castplan.eager.training.underflow import History
from castplan.eager.weights import PlannedWeight
from castplan.models.calls import unwrapped
from castplan.process._compat import modules_and_weights


class _Known(NamedTuple):
    """What the last block worked out. It holds no module, which would keep the model alive."""

    plan: Plan
    outline: list[Any]
    fitted: Plan
    orders: list[Orders]


_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()
# For each model, by the plan's meaning and the weights that it was measured on.
_first_calls: weakref.WeakKeyDictionary[nn.Module, dict[tuple[bytes, str], FirstCall]] = weakref.WeakKeyDictionary()
_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


@contextmanager
def autocast(
    model: nn.Module, plan: Plan | PathLike | None = None, *, dtype: torch.dtype | str | None = None
) -> Iterator[None]:
    """Run the model in mixed precision, in this thread, while the weights that it trains stay FP32.

    Use it where `torch.autocast` would go: around the forward pass and the loss.

    Args:
        model: The model, in any mode, bare or wrapped for distributed training. It is as it was after the block.
        plan: A `Plan` for this model, or its path.
        dtype: float16 or bfloat16, in place of a plan. The rules, pins and contracts then decide alone.

    Under a plan:
        - Heavy ops follow it, and activations, arithmetic, dropout, max pooling and batch norm follow their inputs.
          All else is FP32, rescaled and packed ops included. So are layer and group norms, whose bfloat16 gradients
          are 5 to 10% off on a CPU.
        - If it holds an in-place op in FP32, every heavy op gives an FP32 result.
        - With other weights than it was made on, the first call is checked within 5e-2, except under FSDP.
        - To lower a peft model's adapters too, convert the peft model itself.

    Limits:
        - The block replaces a surrounding `torch.autocast`. With no plan, an op with operands of two dtypes is FP32.
        - Enter it outside compiled code. There, frozen low weights and tensors that cross a graph break report their
          own dtype.
        - Casting the model, FSDP's `param_dtype` over FP32 ops, and `nn.DataParallel` are refused.
        - Without a `GradScaler`, float16 gradients are measured, which waits for the device once a pass. `backward()`
          raises if underflow takes 1.25% of them all or of the median one, or 20% of any one.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    if plan is None:
        with _by_rules(model, dtype):
            yield
        return
    plan, orders = planned(model, plan, "castplan.autocast")
    if dtype is not None and str(dtype).removeprefix("torch.") != plan.policy.dtype:
        raise CastplanError(f"dtype={dtype} conflicts with the plan, which is for {plan.policy.dtype}. Leave one out.")
    first_calls, key = _first_calls.setdefault(model, {}), (plan.digest, plan.fingerprints.weights)
    if key not in first_calls:
        first_calls[key] = FirstCall(model, plan)
    with followed(orders, first_calls[key]):
        yield


def attach(model: nn.Module, plan: Plan | PathLike) -> Following:
    """Make every call of the model follow the plan, for training loops that a library owns. `remove()` undoes it.

    Args:
        model: It is changed in place. Its class, its weights and its `state_dict` stay as they are.
        plan: A `Plan` for this model, or its path.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    plan, orders = planned(model, plan, "castplan.attach")
    if any(map(is_attached, orders)):
        raise CastplanError("A plan is attached to this model already. Call remove() on what castplan.attach gave.")
    return Following(orders, Block(is_open=True), FirstCall(model, plan))


def planned(model: nn.Module, plan: Plan | PathLike, caller: str) -> tuple[Plan, dict[nn.Module, Orders]]:
    """Every step asks again, so the answer is kept while the model has the same parts."""
    modules, weights = modules_and_weights(model) if isinstance(model, nn.Module) else ([], [])
    outline = [*map(id, modules), *((id(weight), weight.dtype, weight.requires_grad) for weight in weights)]
    known = _known.get(model) if modules else None
    if known is None or known.plan is not plan or known.outline != outline:
        fit = fitted(plan, model, caller)
        if fit.integer_dtypes:
            raise CastplanError(f"{caller} has float schemes alone, and the plan has integers. Make one with loss=.")
        check_master_weights(weights, caller)
        orders = orders_for(model, fit)
        known = _Known(plan if isinstance(plan, Plan) else fit, outline, fit, [orders[module] for module in modules])
        _known[model] = known
    return known.fitted, dict(zip(modules, known.orders, strict=True))


def check_master_weights(weights: Sequence[torch.Tensor], caller: str) -> None:
    if PlannedWeight in map(type, weights):
        raise CastplanError(f"{caller} needs FP32 master weights. This model came from castplan.apply, for inference.")
    if sum(weight.numel() * (1 if weight.dtype in LOW else -1) for weight in weights if weight.requires_grad) > 0:
        raise CastplanError(
            f"{caller} needs FP32 master weights, and those that this model trains are low. Call model.float(), or "
            "freeze the low weights and train FP32 adapters."
        )


@contextmanager
def _by_rules(model: nn.Module, dtype: Any) -> Iterator[None]:
    if not isinstance(model, nn.Module):
        raise CastplanError(f"castplan.autocast takes the model first, an nn.Module, not {type(model).__name__}.")
    low = next((known for known in LOW if str(dtype).removeprefix("torch.") == str(known).removeprefix("torch.")), None)
    if low is None:
        given = "" if dtype is None else f", not {dtype!r}"
        raise CastplanError(f"castplan.autocast needs a plan, or dtype=torch.float16 or torch.bfloat16{given}.")
    _, weights = modules_and_weights(model)
    check_master_weights(weights, "castplan.autocast")
    devices = {device.type for device in {weight.device for weight in weights}} - {"meta"}
    with ExitStack() as stack:
        for device in devices or {torch.get_default_device().type}:
            stack.enter_context(torch.autocast(device, low))
        with under_rules(_histories.setdefault(model, History())):
            yield
