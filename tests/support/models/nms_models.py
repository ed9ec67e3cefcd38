"""Small detectors with NMS inside, each followed by the steps that one exporter puts after it."""

import torch
from torch import nn

from tests.support.models.onnx_models import Grid


class Nms(torch.autograd.Function):
    """ONNX's operator. A trace needs only rows of the right form."""

    @staticmethod
    def forward(_, boxes, scores, limit, iou, min_score):
        return torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 2]])

    @staticmethod
    def symbolic(graph, boxes, scores, *options):
        return graph.op(
            "NonMaxSuppression", boxes, scores, *(graph.op("Constant", value_t=torch.tensor([one])) for one in options)
        )


class WithNms(nn.Module):
    def __init__(self, form, min_score=0.7):
        super().__init__()
        self.grid, self.form, self.min_score = Grid("raw"), form, min_score

    def forward(self, images):
        rows = self.grid(images).transpose(1, 2)
        boxes = torch.cat([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2], 2)
        return getattr(self, self.form)(boxes, rows[..., 4:])

    def yolov7(self, boxes, by_class):
        """[n, 7]: image, corners, class and score."""
        scores, classes = by_class.max(2, keepdim=True)
        kept = Nms.apply(boxes + 640 * classes.float(), scores.transpose(1, 2), 100, 0.45, self.min_score)
        image, box = kept[:, 0], kept[:, 2]
        columns = (values[image, box, :].float() for values in (boxes, classes, scores))
        return torch.cat([image[:, None].float(), *columns], 1)

    def mmdeploy(self, boxes, by_class):
        """`dets` and `labels`: NMS for each class, a row of zeros, and then the best 20 at most."""
        images = torch.arange(boxes.shape[0])[:, None]
        likely = by_class.max(2)[0].topk(60)[1]
        boxes, by_class = boxes[images, likely, :], by_class[images, likely, :].transpose(1, 2)
        kept = Nms.apply(boxes, by_class, 10, 0.45, self.min_score)
        image, label, box = kept[:, 0], kept[:, 1], kept[:, 2]
        dets = torch.cat([boxes[image, box], by_class[image, label, box][:, None]], 1)
        dets = dets[None].repeat(boxes.shape[0], 1, 1).where((image == images)[..., None], dets.new_zeros(1))
        labels = label[None].repeat(boxes.shape[0], 1).where(image == images, -label.new_ones(1))
        dets = torch.cat([dets, dets.new_zeros((boxes.shape[0], 1, 5))], 1)
        labels = torch.cat([labels, labels.new_zeros((boxes.shape[0], 1))], 1)
        rows = torch._shape_as_tensor(dets)[1]
        best = dets[:, :, -1].topk(torch.where(rows > 20, 20, rows), dim=1)[1]
        return dets[images, best], labels[images, best]

    def counted(self, boxes, by_class):
        """Boxes, scores, classes and a count, after a filter that comes before NMS."""
        scores, classes = by_class[0].max(1)
        boxes, scores, classes = (values[scores > self.min_score] for values in (boxes[0], scores, classes))
        kept = Nms.apply(boxes[None], scores[None, None], 2**62, 0.45, 0.0)[:, 2][:15]
        return boxes[kept][None], scores[kept][None], classes[kept][None], (scores[kept] > 0).sum()[None]
