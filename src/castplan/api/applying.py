"""`apply`: a plan on the user's own Python model."""

from typing import Any, TypeVar

from torch import nn

from castplan.api.conversion import convert
from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.core.plan import Plan
from castplan.eager.fitting import fitted
from castplan.eager.serving import serve

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model, plan: Plan | PathLike, *, inplace: bool = False, weights: PathLike | None = None, samples: Any = None
) -> Model:
    """The model, of the same class, with low weights and its heavy ops run as the plan says. It is for inference.

    If the weights are not those that the plan was measured on, the first call is checked against FP32.

    Args:
        model: The FP32 model that the plan was made for. It may be on the meta device, to be loaded afterwards.
        plan: A `Plan` or its path.
        inplace: Change and return `model` itself, instead of a copy.
        weights: A safetensors file, or a folder of them, to read the weights from, one at a time. They may be
            FP32, or saved from a served model.
        samples: Real inputs, as for `convert`. The plan is verified on them, and its integers are calibrated on
            them. A plan that has integers needs either these, or `weights` from a served model.

    Weights:
        - If some buffers are in no checkpoint, build the model in float16, and not on the meta device.
        - `state_dict`, and reads and writes outside `forward`, see plain unscaled weights in their low dtype. There,
          call `.float()` on one before you compute with it alone. A write that does not fit is an error.
        - Integer weights cannot be written to, and a slice or a `detach()` of one is a copy. They cannot go through
          `save_pretrained`, and `torch.compile` reads them only in linear layers and embeddings.
        - A `native` plan packs each linear layer on its first call. Layers under 256 wide then take more memory than
          FP32, since rows are padded.
        - A peft model's adapters stay FP32. So do ops of one name in one module that differ in the plan, unless each
          has its own weight, and a `native` plan's attention from a single token.

    The first check:
        - It runs the model twice more. Until it has passed, each low weight takes one more byte.
        - Call the model once before `torch.export` or `torch.jit.trace`.
        - A plan with a metric function is checked by the default metric, and one with no tolerance only for inf and
          NaN.
    """
    if samples is None:
        return serve(model, plan, inplace, weights)
    if weights is not None:
        raise CastplanError("With samples=, the model's own weights are used. Load them first, and leave weights= out.")
    result = convert(model, samples, plan=fitted(plan, model, "castplan.apply"))
    return serve(model, result.plan, inplace, encoded=result._encoded())
