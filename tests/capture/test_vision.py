"""torchvision's detectors. It needs PyPI's build of torch, so this runs under `make test-torch`."""

import onnxruntime
import pytest
import torch
from oracle import relative_error

import castplan

pytestmark = pytest.mark.lengthy

torchvision = pytest.importorskip("torchvision")


def test_faster_rcnn_keeps_its_structure_and_saves_as_onnx(tmp_path):
    options = {"num_classes": 5, "box_score_thresh": 0.0, "rpn_score_thresh": 0.0, "box_detections_per_img": 5}
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, **options)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = None
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 320, 320))  # Without statistics the features vanish, and all scores tie.
    result = castplan.convert(model.eval(), [([torch.rand(3, 200 + n, 240)],) for n in (0, 8)], metric="detections")
    session = onnxruntime.InferenceSession(result.save(tmp_path / "m.onnx").path)
    for image in (torch.rand(3, 180, 300), torch.rand(3, 300, 220)):
        (expected,), (actual,) = model([image]), result.module([image])
        assert list(actual) == list(expected)
        boxes, _, scores = map(torch.tensor, session.run(None, {"images_0": image.numpy()}))
        assert relative_error([expected["scores"].detach()], [scores]) < 1e-2
        assert (torchvision.ops.box_iou(expected["boxes"], boxes).amax(1) > 0.95).sum() >= 3  # Near-ties may swap.
