"""Small networks for the manual and the benchmark. ``network._target_=scripts.small_network.make`` names the first."""

import torch
from torch import nn


def make() -> nn.Module:
    """Return two convolutions and a linear layer, for images of 28 by 28 pixels, with the same weights every time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        convolutions = nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(400, 128), nn.ReLU())


def for_photos() -> nn.Module:
    """Return one convolution with pooling, for colour images of any size, with the same weights every time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())


def perceptron() -> nn.Module:
    """Return three linear layers for images of 28 by 28 pixels. The outputs of their ReLUs are named 2, 4 and 6."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = [part for inputs in (784, 128, 128) for part in (nn.Linear(inputs, 128), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *layers)
