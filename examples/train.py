"""Trains a tiny torchvision detector on the loader's batches: `python examples/train.py SHARDS MODEL_REPOSITORY`."""

import sys

import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

from dalidet.loader import Loader

CLASSES = 91  # one more than the largest class id
EPOCHS = 6


def tiny_detector(canvas_hw: tuple[int, int]) -> nn.Module:
    layers = [nn.Conv2d(3, 32, 8, stride=8), nn.GroupNorm(4, 32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1)]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 32
    # The loader has resized and normalised already, so torchvision's own transform is set to do nothing.
    unchanged = {"min_size": min(canvas_hw), "max_size": max(canvas_hw), "image_mean": [0] * 3, "image_std": [1] * 3}
    return FCOS(backbone, CLASSES, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **unchanged)


def main(shards: str, repository: str) -> None:
    torch.manual_seed(0)
    augment = {"crop": 0.8, "flip": 0.5}
    with Loader(shards, repository, batch_size=8, shuffle=True, targets="dicts", sample={"augment": augment}) as loader:
        images = next(iter(loader)).images
        model = tiny_detector(images.shape[2:]).to(images.device)
        optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for epoch in range(EPOCHS):
            losses = []
            for batch in loader:
                loss = sum(model(list(batch.images.float()), batch.targets).values())
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
