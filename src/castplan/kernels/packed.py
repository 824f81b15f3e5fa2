"""Linear layers over float16 weights packed for FBGEMM. Activations and sums stay FP32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from castplan.fx import nodes
from castplan.fx.clean import Cleaned
from castplan.fx.describe import Index
from castplan.torchlib.weights import Weight

KERNEL = torch.ops.quantized.linear_dynamic_fp16.default

# The names of the activation, the matrix and the bias, and whether the matrix is stored (in, out).
LAYOUTS = {
    "aten::linear": ("input", "weight", "bias", False),
    "aten::addmm": ("mat1", "mat2", "self", True),
    "aten::mm": ("self", "mat2", "", True),
    "aten::matmul": ("self", "other", "", True),
}


@dataclass(frozen=True)
class Packing:
    """Equal for ops that can share one packed copy."""

    matrix: fx.Node
    bias: fx.Node | None
    transposed: bool


@dataclass(frozen=True)
class Packable:
    packing: Packing
    activation: fx.Node
    position: int  # of the activation among the op's arguments


def is_available(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.quantized.engine in ("x86", "fbgemm")


def find_packable(cleaned: Cleaned, index: Index) -> dict[int, Packable]:
    """Only at the top level: a branch or a loop cannot take a packed weight as an operand."""
    written = nodes.written_placeholders(cleaned.graph)

    def is_constant(node: fx.Node) -> bool:
        if node in cleaned.weights:
            return node not in written
        return nodes.shares_memory(node) and all(map(is_constant, node.all_input_nodes))

    def is_operand(node: Any, rank: int) -> bool:
        return nodes.is_fp32(node) and nodes.example_of(node).dim() == rank and is_constant(node)

    found = {}
    for node in cleaned.graph.nodes:
        if node not in index.ops or nodes.name_of(node) not in LAYOUTS or node.kwargs:
            continue
        given = nodes.arguments_of(node)
        *names, transposed = LAYOUTS[nodes.name_of(node)]
        activation, matrix, bias = (given.get(str(name)) for name in names)
        if not is_operand(matrix, 2) or nodes.example_of(activation).dim() < 2:
            continue
        width = nodes.example_of(matrix).shape[transposed]
        if bias is None or (is_operand(bias, 1) and nodes.example_of(bias).shape[0] == width):
            assert activation is not None
            assert matrix is not None
            position = list(given).index(str(names[0]))
            found[index.ops[node]] = Packable(Packing(matrix, bias, transposed), activation, position)
    return found


def operands_of(packing: Packing, weights: dict[fx.Node, Weight]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The matrix as (out, in), and the bias."""

    def evaluate(node: Any) -> Any:
        if node in weights:
            return weights[node].tensor.detach()
        args, kwargs = nodes.map_arguments(node, lambda source, _: evaluate(source))
        return node.target(*args, **kwargs)

    matrix = evaluate(packing.matrix)
    return matrix.t() if packing.transposed else matrix, evaluate(packing.bias) if packing.bias else None


class PackedWeight(nn.Module):
    """Holds the opaque packed object, and shows it in the state dict as a float16 matrix and a bias."""

    def __init__(self, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.nbytes = self._bytes_for(matrix) + (0 if bias is None else bias.nbytes)
        self._pack(matrix, bias)

    def _bytes_for(self, matrix: torch.Tensor) -> int:
        return 2 * matrix.numel()

    def _pack(self, matrix: torch.Tensor, bias: torch.Tensor | None) -> None:
        bias = None if bias is None else bias.clone()
        self.packed = torch.ops.quantized.linear_prepack_fp16(matrix.float().contiguous(), bias)

    def _unpack(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        matrix, bias = torch.ops.quantized.linear_unpack_fp16(self.packed)
        return matrix.half(), bias

    def __reduce__(self) -> Any:
        return PackedWeight, self._unpack()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in zip(("matrix", "bias"), self._unpack(), strict=True):
            if tensor is not None:
                destination[prefix + name] = tensor

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        _, _, missing, *_ = rest
        if prefix + "matrix" in state:
            self._pack(state[prefix + "matrix"], state.get(prefix + "bias"))
        else:
            missing.append(prefix + "matrix")
