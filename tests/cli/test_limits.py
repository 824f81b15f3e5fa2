"""Inputs at and past the limits that the manual states."""

import resource
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from models import Mlp

import castplan
from castplan.api.checking.gate import check
from castplan.cli.sample_files import read_samples
from castplan.cli.text_files import LARGEST_TEXT, read_lines

pytestmark = pytest.mark.lengthy

PLAN = (Path(__file__).parents[1] / "released/version-1/mlp.json").read_text()
LOAD_PLAN = """
import castplan
try:
    castplan.Plan.load("p.json")
except castplan.CastplanError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize(
    ("start", "filler", "end", "message"),
    [
        ('{"format": [', "[],", "[]]}", "not a castplan plan"),
        (PLAN.partition('"keep_fp32": [')[0] + '"keep_fp32": [', '"ab",', '"a"]}}', "more than 2,000,000 values"),
        ('{"format": "castplan-plan", "', "a", '": 1}', 'unknown field "aaa'),
    ],
    ids=["lists", "selectors", "one name"],
)
def test_a_plan_of_60_megabytes_gets_a_short_error_in_a_gigabyte(start, filler, end, message):
    Path("p.json").write_text(start + filler * (60_000_000 // len(filler)) + end)
    command = [sys.executable, "-c", LOAD_PLAN]
    said = subprocess.run(command, preexec_fn=cap_memory, capture_output=True, text=True, check=True).stdout
    Path("p.json").unlink()
    assert message in said
    assert len(said) < 400


def test_a_small_pt_file_that_stands_for_a_huge_one():
    wide, deep, endless = [torch.ones(1)], [torch.ones(1)], []
    for _ in range(40):
        wide, deep = [wide] * 9, [deep]
    endless.append(endless)
    for content, message in [
        (wide, "more than 100,000 items"),
        (deep, "deeper than 32 levels"),
        (endless, "deeper than 32 levels"),
        (torch.ones(1).expand(2**20, 2**20), "limit of 4 GiB"),
    ]:
        torch.save({"x": content}, "s.pt")
        with pytest.raises(castplan.CastplanError, match=rf"s\.pt .*{message}"):
            list(read_samples([Path("s.pt")], None))


def test_a_text_file_past_the_limit():
    with Path("p.txt").open("wb") as file:
        file.truncate(LARGEST_TEXT + 1)
    with pytest.raises(castplan.CastplanError, match="larger than 64 MiB"):
        read_lines(Path("p.txt"))


def test_check_lets_go_of_each_batch(monkeypatch):
    monkeypatch.setattr("castplan.inputs.spool.BYTES_IN_MEMORY", 0)
    model, outputs, alive = Mlp().eval(), [], []
    torch.export.save(torch.export.export(model, (torch.randn(4, 16),)), "m.pt2")

    def count(module, inputs, output):
        outputs.append(weakref.ref(output))
        alive.append(sum(each() is not None for each in outputs))

    model.register_forward_hook(count)
    checked = check(Path("m.pt2"), model, (torch.randn(4, 16) for _ in range(20)), 1e-2, "auto")
    assert (checked.passed, checked.batches) == (True, 20)
    assert max(alive) <= 2
