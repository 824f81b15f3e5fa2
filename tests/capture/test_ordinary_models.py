"""Models that need no wrapper, whatever their containers, names and dtypes."""

import copy
import pickle
from collections import UserDict
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from loaders import load
from models import Mlp, Wrapped, noise
from oracle import error_of, relative_error, watch
from torch import nn

import castplan

pytestmark = pytest.mark.lengthy


@dataclass(frozen=True)
class Query:
    rows: torch.Tensor
    extras: UserDict
    gain: float = 2.0


@dataclass
class Reply:
    logits: torch.Tensor
    kind: str = "scores"
    doubled: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.logits = self.logits + 1
        self.doubled = self.logits * 2


class Answering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, query):
        assert isinstance(query, Query)
        assert isinstance(query.extras, UserDict)
        return Reply(self.layer(query.rows) * query.gain + query.extras["shift"])


def query(rows):
    return Query(torch.randn(rows, 8), UserDict(shift=torch.randn(8)))


def test_dataclasses_and_mappings_go_in_and_come_out():
    def metric(reference, outputs):
        return relative_error(reference.doubled, outputs.doubled)

    model, later = Answering(), query(7)
    result = castplan.convert(model, [query(3), query(4)], metric=metric)
    for module in (result.module, pickle.loads(pickle.dumps(result.module))):
        reply = module(later)
        assert (type(reply), reply.kind) == (Reply, "scores")
        assert 0 < relative_error(vars(model(later)), vars(reply)) < 1e-2
    with pytest.raises(castplan.CastplanError, match=r"query is not nested .*'shift'.*'other'"):
        result.module(Query(later.rows, UserDict(other=later.rows)))
    assert not pytree_knows(Query)


def pytree_knows(kind):
    return kind in torch.utils._pytree.SUPPORTED_NODES


@pytest.mark.parametrize("suffix", [".pt2", ".pt", ".onnx"])
def test_a_file_takes_dicts_for_dataclasses_and_copes_with_text(suffix, tmp_path):
    model, later = Answering(), query(5)
    loaded = load(castplan.convert(model, query(3)).save(tmp_path / f"m{suffix}").path)
    outputs = loaded({"rows": later.rows, "extras": dict(later.extras), "gain": 2.0})
    assert relative_error(model(later).logits, outputs[0 if suffix == ".onnx" else "logits"]) < 1e-2


def test_onnx_gives_constant_numbers_as_tensors(tmp_path):
    model = Wrapped(lambda m, x: ("text", m.layer(x), 3, 0.5), layer=nn.Linear(8, 8))
    saved = castplan.convert(model, noise(4, 8)).save(tmp_path / "m.onnx")
    assert [each.item() for each in load(saved.path)(torch.randn(2, 8))[1:]] == [3, 0.5]
    assert any("output[0] is 'text'" in note for note in saved.notes)


def test_submodules_may_have_any_name(tmp_path):
    heads = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("in", "in_", 'say "if"')})
    model = Wrapped(lambda m, x: sum(head(m.graph(x)) for head in m.heads.values()), heads=heads, graph=nn.Linear(8, 8))
    result = castplan.convert(model, noise(4, 8))
    assert result.module.state_dict().keys() == model.state_dict().keys()
    for module in (result.module, load(result.save(tmp_path / "m.pt2").path)):
        assert 0 < error_of(module, model, torch.randn(3, 8)) < 1e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_low_model_is_judged_by_its_weights_in_fp32(dtype):
    model, x = Mlp().to(dtype), torch.randn(9, 16).to(dtype)
    result, expected = castplan.convert(model, x[:4]), copy.deepcopy(model).float()(x.float())
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    for module in (result.module, castplan.apply(model, result.plan)):
        assert relative_error(expected, module(x)) < 2e-3
        assert torch.equal(module(x), module(x.float()))


def test_gradients_inside_forward():
    def forces(m, positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = m.outer(F.gelu(F.layer_norm(m.inner(positions), (8,)))).exp().sum()
            return -torch.autograd.grad(energy, positions)[0]

    model = Wrapped(forces, inner=nn.Linear(3, 8), outer=nn.Linear(8, 1))
    module, x = castplan.convert(model, noise(2, 6, 3)).module, torch.randn(3, 11, 3)
    assert error_of(module, model, x) < 1e-2
    assert torch.float16 in watch(module, x).dtypes("mm")
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm]
)
def test_normalised_weights(normed):
    model, x = (
        nn.Sequential(normed(nn.Conv1d(4, 8, 3)), nn.Tanh(), normed(nn.Conv1d(8, 2, 3))).eval(),
        torch.randn(3, 4, 40),
    )
    result = castplan.convert(model, noise(2, 4, 20))
    for module in (result.module, castplan.apply(model, result.plan)):
        assert 0 < error_of(module, model, x) < 1e-2
