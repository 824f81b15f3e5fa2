import subprocess
import sys
from dataclasses import dataclass

import failure_cases
import pytest
import torch
from capture.test_structures import Counter, Nested, nested_batch, tied_model
from loaders import load_strictly
from models import Mlp, RoundedTwice, Wrapped, noise
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn

import castplan

LOAD_WITHOUT_CASTPLAN = """
import sys, torch
sys.modules["castplan"] = None
torch.save(torch.export.load("m.pt2").module()(torch.load("x.pt")), "y.pt")
"""


def reloaded(result, tmp_path):
    return torch.export.load(result.save(tmp_path / "m.pt2").path).module()


@pytest.mark.lengthy
def test_the_file_runs_without_castplan_at_half_the_size(tmp_path):
    model = Mlp(512)
    result = castplan.convert(model, noise(4, 512))
    saved = result.save(str(tmp_path / "m.pt2"))
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt2"]
    assert saved.path.stat().st_size < 0.52 * weight_bytes(model)
    assert saved.error == pytest.approx(result.report.error)

    x = torch.randn(7, 512)
    torch.save(x, tmp_path / "x.pt")
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_CASTPLAN], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "y.pt"), result.module(x))


@pytest.mark.parametrize(
    "case",
    [
        failure_cases.overflow_in_rarely_taken_branch,
        failure_cases.cache_buffer_written_through_view,
        failure_cases.lstm_with_fp32_initial_state,
        failure_cases.author_disabled_autocast_region,
        failure_cases.custom_op_takes_fp32_only,
    ],
)
@pytest.mark.lengthy
def test_structures_survive(case, tmp_path):
    model, batches = case()
    module = reloaded(castplan.convert(model, batches), tmp_path)
    assert max(error_of(module, model, *batch) for batch in batches) < 1e-2
    assert watch(module, *batches[0]).dtypes_with(model.safe.weight) == {torch.float16}


@pytest.mark.lengthy
def test_operators_that_a_fresh_process_cannot_import_are_named(tmp_path, capsys):
    @torch.library.custom_op("saving::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    model = Wrapped(lambda m, x: triple(m.layer(x)), layer=nn.Linear(8, 8))
    assert error_of(reloaded(castplan.convert(model, noise(4, 8)), tmp_path), model, torch.randn(4, 8)) < 1e-2
    printed = capsys.readouterr().err
    assert "Register these operators before loading the file: saving::triple" in printed
    assert "verified in this process" in printed


@pytest.mark.lengthy
def test_a_data_dependent_size_that_the_model_asserts(tmp_path):
    def forward(m, x):
        torch._check(torch.unique_consecutive((x > 0).sum(1)).shape[0] == 1)
        return m.layer(x)

    model = Wrapped(forward, layer=nn.Linear(4, 4))
    module = reloaded(castplan.convert(model, torch.rand(3, 4)), tmp_path)
    assert error_of(module, model, torch.rand(5, 4)) < 1e-2
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(torch.ones(4, 4).tril())


def test_tied_weights_are_saved_once(tmp_path):
    assert weight_bytes(reloaded(castplan.convert(tied_model(), torch.arange(6)), tmp_path)) == 500 * 16 * 2


def test_state_is_saved_as_it_was_at_conversion(tmp_path):
    model = Counter()
    result = castplan.convert(model, noise(4, 8))
    result.module(torch.randn(4, 8))
    module = reloaded(result, tmp_path)
    assert max(error_of(module, model, x) for x in noise(4, 8)) < 1e-2


def test_nested_arguments_and_named_tuples(tmp_path, capsys):
    model = Nested()
    module = reloaded(castplan.convert(model, nested_batch(3)), tmp_path)
    batch = nested_batch(6)
    assert type(module(**batch)["pair"]) is tuple
    assert relative_error(model(**batch), module(**batch)) < 1e-2
    assert "['pair'][0] was ['pair'].left" in capsys.readouterr().err


@dataclass
class Scores:
    logits: torch.Tensor


torch.export.register_dataclass(Scores)


def test_classes_become_dicts_and_low_io_stays_low(tmp_path):
    model = Wrapped(lambda m, scores: Scores(m.layer(scores.logits)), layer=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    result = castplan.convert(model, (Scores(x),), io="low")
    outputs = reloaded(result, tmp_path)({"logits": x.half()})
    assert outputs.keys() == {"logits"}
    assert torch.equal(outputs["logits"], result.module(Scores(x)).logits)


@pytest.mark.lengthy
def test_the_file_enforces_the_same_sizes(tmp_path):
    def forward(m, x):
        return m.block(x) * (2 if x.shape[1] > 10 else 1)

    model = Wrapped(forward, block=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    module = reloaded(castplan.convert(model, torch.randn(2, 5, 8)), tmp_path)
    for shape in ((1, 1, 8), (1, 10, 8), (3, 1, 8), (6, 7, 8)):
        assert error_of(module, model, torch.randn(shape)) < 1e-2
    for shape in ((1, 11, 8), (2, 11, 8)):
        with pytest.raises(AssertionError, match="Guard failed"):
            module(torch.randn(shape))


def test_a_file_that_fails_its_check_leaves_the_old_one_whole(tmp_path):
    path = tmp_path / "m.pt2"
    path.write_text("old")
    result = castplan.convert(Mlp(), noise(4, 16))
    result.module.head.weight.mul_(2)
    with pytest.raises(castplan.ToleranceError, match="was not written: reloaded, its error is"):
        result.save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("m.pt2", "old")]


def test_bad_destinations(tmp_path):
    result = castplan.convert(Mlp(), noise(4, 16))
    for path, options, message in (
        (tmp_path / "m.bin", {}, "Cannot tell a format"),
        (tmp_path / "m.pt2", {"format": "zip"}, "no format 'zip'"),
        (tmp_path / "m.pt2", {"colour": 1}, "no option colour"),
        (tmp_path / "missing" / "m.pt2", {}, "does not exist"),
        (tmp_path, {"format": "pt2"}, "is a folder"),
    ):
        with pytest.raises(castplan.CastplanError, match=message):
            result.save(path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.lengthy
def test_a_generic_result_that_misses_in_the_runtime_is_searched_again(tmp_path, capsys):
    model, x = RoundedTwice(), torch.randn(4, 16)
    tolerance = 4 * castplan.convert(model, x).report.error
    result = castplan.convert(model, iter([x]), tolerance=tolerance)
    with pytest.raises(castplan.ToleranceError):
        result.save_as_planned(tmp_path / "m.onnx")
    saved = result.save(tmp_path / "m.onnx")
    assert error_of(load_strictly(saved.path), model, x) <= saved.plan.policy.tolerance == tolerance
    assert saved.plan.ops != result.plan.ops
    assert "Searching again" in capsys.readouterr().err
