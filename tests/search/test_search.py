import gc
import math
import random
import re
import statistics

import pytest
import torch
from models import Cancelling, Mlp, Wrapped, noise
from oracle import error_of, watch
from torch import nn

import castplan
from castplan.metrics.outputs import Comparison, OutputError
from castplan.search.headroom import error_to_expect


def test_a_deeper_model_takes_no_more_trials(caplog):
    def trials(layers):
        def block():
            return Wrapped(lambda m, x: x + 0.1 * m.layer(x), layer=nn.Linear(16, 16))

        model = nn.Sequential(*(block() for _ in range(layers)), Cancelling())
        caplog.clear()
        with caplog.at_level("INFO", "castplan"):
            plan = castplan.convert(model, noise(4, 16)).plan
        pinned = [op.key.module for op in plan.ops if op.rule == "measured" and op.key.name == "aten::linear"]
        assert pinned == [f"{layers}.fragile"]
        return sum(message.startswith("A trial") for message in caplog.messages)

    assert 0 < trials(70) <= trials(14) + 1  # One more or less depends on the order of the suspects.


def test_pins_that_only_the_second_worst_batch_needs():
    def forward(m, x, y):
        return m.first(x) + m.second(y)

    model = Wrapped(forward, first=Cancelling(), second=Cancelling())
    for part in (model.first, model.second):
        part.first.bias.data.zero_()
        part.fragile.bias.data.fill_(1000)  # With an input of zeros, the offset is taken off exactly.
    x, zeros = torch.randn(4, 16), torch.zeros(4, 16)
    samples = [(x, zeros), (zeros, x)]
    result = castplan.convert(model, samples)
    assert {"first.fragile", "second.fragile"} <= {op.key.module for op in result.plan.ops if op.rule == "measured"}
    assert all((result.module(*each) - model(*each)).norm() < 1e-2 * model(*each).norm() for each in samples)


def test_the_responsible_layer_is_pinned_and_no_other():
    model = Cancelling()
    samples = noise(4, 16)
    assert error_of(castplan.convert(model, samples, tolerance=None).module, model, samples[0]) > 1e-2

    result = castplan.convert(model, samples)
    kernels = watch(result.module, samples[0])
    dtypes = [kernels.dtypes_with(layer.weight) for layer in (model.first, model.fragile, model.last)]
    assert dtypes == [{torch.float16}, {torch.float32}, {torch.float16}]
    assert error_of(result.module, model, torch.randn(9, 16)) < 1e-2
    (row,) = (line for line in str(result.report).splitlines() if line.startswith("  fragile"))
    assert re.search(r"float16 would use .* the tolerance to save \d+% of the bytes", row)
    assert "models.py:" in row


@pytest.mark.parametrize("tolerance", [4e-4, 2e-4, 1e-5, 0])
def test_tight_tolerances_are_met(tolerance):
    model, samples = Mlp(), noise(8, 16)
    module = castplan.convert(model, samples, tolerance=tolerance).module
    assert max(error_of(module, model, x) for x in samples) <= tolerance


def test_a_batch_kept_out_of_the_search_joins_it_if_it_fails():
    # The quiet batch sets no record, so it is the one kept out, and only it drowns in the bias's rounding.
    model = Wrapped(lambda m, x: nn.functional.normalize(m.layer(x) - m.layer.bias), layer=nn.Linear(8, 8))
    samples = [*noise(4, 8, count=2), torch.randn(4, 8) / 1000]
    assert castplan.convert(model, samples[:2]).report.lowered_share == 1
    result = castplan.convert(model, samples)
    assert error_of(result.module, model, samples[2]) <= 1e-2
    assert result.report.held_out_error is None


def test_held_out_error_needs_three_batches():
    assert castplan.convert(Mlp(), noise(4, 16, count=2)).report.held_out_error is None
    report = castplan.convert(Mlp(), noise(4, 16, count=20)).report
    assert 0 < report.held_out_error <= report.error
    assert report.held_out_batches == 16


def test_discrete_outputs_force_pins_and_the_report_names_a_metric():
    model = Wrapped(lambda m, x: m.head(m.body(x)).argmax(-1), body=nn.Linear(16, 16), head=nn.Linear(16, 64))
    x = torch.randn(4000, 16)
    result = castplan.convert(model, x)
    assert torch.equal(result.module(x), model(x))
    assert "Discrete outputs forced pins: output" in str(result.report)
    assert 'metric="top1" or "logits"' in str(result.report)


def test_logits_metric_sees_through_a_shared_offset():
    model = Wrapped(lambda m, x: {"logits": m.layer(x) + 900}, layer=nn.Linear(16, 10))
    x = torch.randn(32, 16)
    for metric, is_close in (("l2", False), ("logits", True), ("auto", True)):
        module = castplan.convert(model, x, metric=metric, force_low="layer", io="low").module
        moved = (module(x)["logits"].float().softmax(-1) - model(x)["logits"].softmax(-1)).abs().sum(-1).mean() / 2
        assert (moved < 1e-2) == is_close


def test_if_nothing_is_lowered_the_report_says_that_first():
    result = castplan.convert(Wrapped(lambda m, x: x.softmax(-1)), noise(4, 8))
    assert str(result.report).startswith("Nothing could be lowered")
    assert result.report.error == 0


def test_trials_reuse_their_common_prefix_and_find_the_same_plan(monkeypatch):
    blocks = (layer for _ in range(12) for layer in (torch.nn.Linear(16, 16), torch.nn.LeakyReLU(0.9, inplace=True)))
    samples = noise(4, 16)
    program = torch.export.export(torch.nn.Sequential(*blocks, Cancelling()), (samples[0],))

    def search():
        kernels = watch(lambda: castplan.convert(program, samples, metric=l2).plan)
        return kernels.outputs.to_json(), kernels.count("addmm")

    def l2(expected, outputs):  # A function has no gradients to follow, so trials find each op's error.
        return float((outputs - expected).norm() / expected.norm())

    plan, work = search()
    monkeypatch.setattr("castplan.fx.prefixes._size", lambda _: math.inf)
    plan_from_scratch, work_from_scratch = search()
    assert plan == plan_from_scratch
    assert "measured" in plan
    assert work < 0.8 * work_from_scratch


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: torch.jit.trace(model, torch.randn(4, 16))])
def test_samples_that_wait_on_disk_give_the_same_plan(prepare, monkeypatch):
    model, alive = prepare(Cancelling()), []

    def loader():
        torch.manual_seed(0)
        yield from (torch.randn(37, 16) for _ in range(40))

    def counting_l2(expected, outputs):
        if len(alive) % 20 == 0:
            gc.collect()
            alive.append(sum(type(each) is torch.Tensor and each.shape == (37, 16) for each in gc.get_objects()))
        else:
            alive.append(0)
        return float((outputs - expected).norm() / expected.norm())

    def search():
        alive.clear()
        return castplan.convert(model, loader(), metric=counting_l2).plan.to_json(), max(alive)

    plan, in_memory = search()
    monkeypatch.setattr("castplan.inputs.spool.BYTES_IN_MEMORY", 0)
    spooled_plan, fewer_in_memory = search()
    assert "measured" in plan
    assert spooled_plan == plan
    assert fewer_in_memory <= in_memory - 30


def test_no_room_for_the_samples_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr("castplan.inputs.spool.BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(castplan.CastplanError, match="Set TMPDIR"):
        castplan.convert(Mlp(), noise(4, 16))


def test_a_first_plan_that_barely_passes_is_given_headroom():
    model, fresh = nn.Sequential(Mlp(32), nn.Linear(4, 32)).eval(), torch.randn(200, 4, 32)
    plain = castplan.convert(model, fresh[0], dtype="bfloat16", tolerance=None).module
    by_error = sorted(fresh, key=lambda x: error_of(plain, model, x))
    samples, tolerance = by_error[60:141:40], error_of(plain, model, by_error[145])
    result = castplan.convert(model, samples, dtype="bfloat16", tolerance=tolerance)
    before, after = (sum(error_of(each, model, x) > tolerance for x in fresh) for each in (plain, result.module))
    assert after <= 10 < before


def test_pins_that_only_leave_room_are_explained():
    model, x = nn.Linear(64, 1), torch.randn(1, 64)
    result = castplan.convert(model, x)
    careful = result.at(tolerance=3 * result.report.error)
    assert careful.report.lowered_ops == 0
    assert watch(careful.module, x).dtypes("addmm") == {torch.float32}
    assert re.search(r"The samples may use only \d% of the tolerance", str(careful.report))


def test_the_margin_shrinks_with_more_samples_and_grows_with_their_spread():
    def expected(errors, numbers=10_000):
        return error_to_expect(
            [Comparison(each, (OutputError("output", each, numbers=numbers),)) for each in errors], "l2"
        )

    assert 1 <= expected([1.0] * 100) < 1.3 < expected([0.3, 0.4, 0.5, 1.0]) < expected([1.0]) < 2.5
    assert expected([1.0, 1.0], numbers=2) > 3 * expected([1.0, 1.0])


def test_large_weights_that_no_rule_lowers_are_named():
    model = Wrapped(lambda m, x: torch.cdist(m.first(x), m.table), first=nn.Linear(8, 8), table=torch.randn(500, 8))
    assert "table (read by aten::cdist)" in str(castplan.convert(model, noise(4, 8)).report)


@pytest.mark.parametrize(("batches", "most_misses"), [(6, 1 / 30), (64, 1 / 300)])
def test_more_samples_make_a_miss_rarer(batches, most_misses):
    spread, chance, rates = 0.2, random.Random(0), []
    for _ in range(200):
        errors = [chance.lognormvariate(0, spread) for _ in range(batches)]
        limit = error_to_expect([Comparison(error, (OutputError("output", error),)) for error in errors], "l2")
        rates.append(1 - statistics.NormalDist(0, spread).cdf(math.log(limit)))
    assert most_misses / 10 < statistics.mean(rates) < most_misses
