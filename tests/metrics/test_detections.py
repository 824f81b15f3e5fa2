import pytest
import torch
from detector import Detector, overlaps
from models import Mlp
from oracle import watch

import castplan
from castplan.metrics.outputs import compare


def rows(*detections):
    """Each is (left edge, score, label)."""
    table = torch.tensor(detections).reshape(-1, 3)
    boxes = table[:, :1] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 50, 50])
    return [{"boxes": boxes, "scores": table[:, 1], "labels": table[:, 2].long()}]


FOUND = (0, 0.93, 1), (100, 0.82, 2), (200, 0.63, 1)


@pytest.mark.parametrize(
    ("outputs", "passes"),
    [
        (FOUND[::-1], True),
        (((0.02, 0.9301, 1), *FOUND[1:]), True),
        ((*FOUND, (300, 0.5002, 1)), True),  # just over a score threshold
        ((*FOUND[:2], (300, 0.629, 2)), True),  # a tie for the last place
        ((*FOUND[:2], (210, 0.631, 1)), True),  # NMS kept the other of two
        (FOUND[1:], False),
        (FOUND[:2], False),
        ((), False),
        ((*FOUND, (300, 0.77, 1)), False),
        (((0, 0.73, 1), *FOUND[1:]), False),
        ([(left, score, 0) for left, score, _ in FOUND], False),
        ([(left + 10, score, label) for left, score, label in FOUND], False),
        (((0, torch.nan, 1), *FOUND[1:]), False),
    ],
)
def test_the_metric(outputs, passes):
    assert (compare(rows(*FOUND), rows(*outputs), "detections").error <= 1e-2) == passes


def test_other_layouts_and_empty_results():
    def table(found):
        return torch.column_stack([each.float() for each in found[0].values()])

    for layout in (table, lambda found: tuple(found[0].values()), lambda found: table(found)[None]):
        assert compare(layout(rows(*FOUND)), layout(rows(*FOUND[::-1])), "detections").error == 0
        assert compare(layout(rows(*FOUND)), layout(rows(*FOUND[1:])), "detections").error > 1e-2
        assert compare(layout(rows()), layout(rows()), "detections").error == 0


def test_outputs_that_are_not_detections():
    with pytest.raises(castplan.CastplanError, match="found no detections"):
        castplan.convert(Mlp(), torch.randn(4, 16), metric="detections")


def images(*sizes):
    return [torch.randn(3, *size) for size in sizes]


@pytest.mark.parametrize("lengths", ["equal", "different"])
@pytest.mark.lengthy
def test_a_detector_keeps_its_work_low_and_runs_from_its_file(lengths, tmp_path):
    model = Detector()
    samples = [(images((48, 64), (56, 40)),), (images((64, 64), (32, 48)),), ([torch.zeros(3, 40, 40)] * 2,)]
    samples += [(images((40, 72)),)] * (lengths == "different")
    result = castplan.convert(model, samples, metric="detections")
    assert ("torch.jit.script" in str(result.report)) == (lengths == "different")
    saved = result.save(tmp_path / "detector.pt")
    assert "detector::nms" in " ".join(saved.notes)

    unseen = [*images((80, 96)), torch.zeros(3, 36, 36)]
    kernels = watch(torch.jit.load(saved.path), unseen)
    assert kernels.low_share() >= 0.9
    (want, _), (got, nothing) = model(unseen), kernels.outputs
    assert nothing["boxes"].shape == (0, 4)
    assert len(want["scores"]) > 10
    overlap, partner = overlaps(want["boxes"], got["boxes"]).max(1)
    same = (overlap > 0.99) & (want["labels"] == got["labels"][partner])
    assert same.float().mean() > 0.9
    assert torch.allclose(want["scores"][same], got["scores"][partner[same]], atol=5e-3)
