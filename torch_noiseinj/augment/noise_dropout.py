"""Input noise followed by dropout, as one method that runs and estimators know by name."""

from typing import Any

from torch import nn

from torch_noiseinj._util.checks import Array
from torch_noiseinj.augment.base import SEVERAL
from torch_noiseinj.augment.composed import Chain
from torch_noiseinj.augment.methods import Dropout, GaussianNoise, register


@register
class NoiseDropout(Chain):
    """Add Gaussian noise to the inputs, and then apply the paper's dropout to the pre-activations.

    It makes the same copies as ``Chain(GaussianNoise(std), Dropout(rate))``. Its strength is ``std``, so at the
    strength 0 it still drops.
    """

    method = "noise_dropout"
    stage = SEVERAL
    level_name = "std"

    def __init__(self, std: Any, rate: Any = 0.2) -> None:
        # Chain.__init__ is skipped: it would set ``level``, which here lives in a part that does not exist yet.
        nn.Module.__init__(self)
        self.parts = nn.ModuleList([GaussianNoise(std), Dropout(rate)])

    @property
    def level(self) -> float | Array:
        """The standard deviation of the noise."""
        return self.parts[0].level

    @level.setter
    def level(self, value: Any) -> None:
        self.parts[0].level = value

    std = level

    @property
    def rate(self) -> float | Array:
        """The probability that a pre-activation is dropped."""
        return self.parts[1].level

    @rate.setter
    def rate(self, value: Any) -> None:
        self.parts[1].level = value
