"""A small detector in torchvision's style, with an NMS operator of its own."""

import numpy
import torch
from torch import nn


@torch.library.custom_op("detector::nms", mutates_args=())
def nms(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    too_close = (overlaps(boxes, boxes) > threshold).numpy()  # Capture tries large images, where torch's rows are slow.
    kept, is_dropped = [], numpy.zeros(len(boxes), bool)
    for row in scores.argsort(descending=True, stable=True).tolist():
        if not is_dropped[row]:
            kept.append(row)
            is_dropped |= too_close[row]
    return torch.tensor(kept, dtype=torch.long)


@nms.register_fake
def _(boxes, scores, threshold):
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)


def overlaps(a, b):
    shared = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0).prod(-1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - shared)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.ReLU()
        )
        self.classes, self.boxes = nn.Conv2d(32, 3, 1), nn.Conv2d(32, 4, 1)
        with torch.no_grad():
            self.classes.weight *= 20
            self.classes.bias.fill_(-3)
        self.eval()

    def forward(self, images: list[torch.Tensor]):
        results: list[dict[str, torch.Tensor]] = []
        for image in images:
            features = self.backbone(image[None])
            scores, labels = self.classes(features)[0].flatten(1).sigmoid().max(0)
            rows, columns = torch.arange(features.shape[2]), torch.arange(features.shape[3])
            centres = 4.0 * torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
            reach = 6 * self.boxes(features)[0].flatten(1).t().exp()
            boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
            confident = torch.nonzero(scores > 0.3)[:, 0]
            kept = confident[torch.ops.detector.nms(boxes[confident], scores[confident], 0.4)]
            results.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
        return results
