"""Ops that torch's ONNX exporter gets wrong or refuses. Each file is run on inputs of other sizes."""

import onnx
import onnxruntime
import pytest
import torch
from loaders import load
from oracle import relative_error
from packaging.version import Version
from torch import nn

import castplan

pytestmark = pytest.mark.lengthy


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layer, self.step = nn.Linear(8, 8), step

    def forward(self, x, index):
        return self.step(self.layer(x), index)


def batch(rows, picks):
    return torch.randn(rows, 8), torch.randint(rows, (picks,))


def shipped(model, samples, path):
    return load(castplan.convert(model.eval(), samples).save(path).path)


def test_every_reduction_of_a_scatter(tmp_path):
    def step(x, index):
        sent, spread = x[index.flip(0)], index[:, None].expand(-1, 8)
        kinds = [(name, keeps) for name in ("sum", "mean", "amax", "amin", "prod") for keeps in (True, False)]
        scattered = [x.scatter_reduce(0, spread, sent, name, include_self=keeps) for name, keeps in kinds]
        return *scattered, x.clone().index_reduce_(0, index, sent, "mean", include_self=False)

    model, unseen = Model(step), batch(30, 40)
    assert relative_error(model(*unseen), shipped(model, batch(6, 9), tmp_path / "m.onnx")(*unseen)) < 1e-2


def test_chunks_and_splits_of_a_free_axis(tmp_path):
    model = Model(lambda x, index: [part.mean(0) for part in (*x.chunk(3), *x.split((x.shape[0] + 1) // 2))])
    file = shipped(model, batch(12, 2), tmp_path / "m.onnx")
    assert relative_error(model(*(unseen := batch(18, 2))), file(*unseen)) < 1e-2


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_noise_is_verified_and_stays_random(tmp_path, name):
    model = Model(lambda x, index: x * torch.rand_like(x) + 0.5 * torch.randn(x.shape))
    saved = castplan.convert(model.eval(), batch(6, 2)).save(tmp_path / name)
    assert 0 <= saved.error < 1e-2
    x, index = torch.randn(1, 8).repeat(20000, 1), torch.zeros(2, dtype=torch.long)
    assert relative_error(torch.std_mean(model(x, index), 0), torch.std_mean(load(saved.path)(x, index)[0], 0)) < 5e-2


@pytest.mark.parametrize("draw", [torch.rand_like, torch.randn_like, lambda x: torch.randn(20000, 8)[: x.shape[0]]])
def test_openvino_draws_each_noise_by_itself(tmp_path, draw):
    model = Model(lambda x, index: x + (draw(x) - draw(x)))
    file = load(castplan.convert(model.eval(), batch(6, 2)).save(tmp_path / "m.xml").path)
    x, index = torch.randn(1, 8).repeat(20000, 1), torch.zeros(2, dtype=torch.long)
    first, second = (file(x, index)[0] for _ in range(2))
    assert relative_error(model(x, index).std(0), first.std(0)) < 5e-2
    assert not torch.equal(first, second)


@pytest.mark.parametrize("shape", [(8,), ()])
def test_openvino_draws_noise_of_a_fixed_shape_in_every_call(tmp_path, shape):
    model = Model(lambda x, index: x - torch.randn(shape))
    file, given = load(castplan.convert(model.eval(), batch(6, 2)).save(tmp_path / "m.xml").path), batch(1, 2)
    spread = torch.cat([file(*given)[0] for _ in range(1000)]).std(0)
    assert relative_error(torch.ones(8), spread) < 0.1


def test_a_model_with_noise_is_tuned_in_a_runtime():
    model = Model(lambda x, index: x + torch.randn_like(x))
    assert castplan.convert(model.eval(), batch(6, 2), target="onnxruntime").report.error < 1e-2


@pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.24"), reason="it has no inverse of a real DFT")
def test_sound_through_a_spectrum_and_back(tmp_path):
    def step(x, index):
        window = torch.hann_window(16)
        return torch.istft(
            torch.stft(x.reshape(1, -1), 16, 4, window=window, return_complex=True) * 2, 16, 4, window=window
        )

    model, unseen = Model(step), batch(30, 2)
    assert relative_error([model(*unseen)], shipped(model, batch(12, 2), tmp_path / "m.onnx")(*unseen)) < 1e-2


def test_a_write_by_index_leaves_no_transpose_for_a_runtime_to_fuse(tmp_path):
    model, unseen = Model(lambda x, index: torch.zeros_like(x).index_put((index,), x[index])), batch(8, 3)
    assert relative_error([model(*unseen)], shipped(model, batch(12, 2), tmp_path / "m.onnx")(*unseen)) < 1e-2
    assert "Transpose" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.mean = kind(8, 16, num_layers=2, batch_first=True, bidirectional=True), [0.5] * 8

    def forward(self, x, lengths):
        x = x - torch.as_tensor(self.mean, dtype=x.dtype, device=x.device)
        packed, state = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-1.0)[0], state


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_packed_sequences_with_their_last_states(tmp_path, kind):
    model, unseen = Tagger(kind), (torch.randn(4, 13, 8), torch.tensor([2, 11, 1, 6]))
    file = shipped(model, (torch.randn(3, 7, 8), torch.tensor([5, 7, 3])), tmp_path / "m.onnx")
    with torch.no_grad():
        assert relative_error(model(*unseen), file(*unseen)) < 1e-2
