"""Several frozen random layers, one after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.features.maps import RandomLayer, draw_bias, draw_matrix


@dataclass(frozen=True)
class DeepLayers(RandomLayer):
    """The features of ``depth`` random layers σ(xF + b), which all have the same width and activation.

    What a ``RandomLayer`` has, such as its matrix and its pre-activations, belongs to the first of them. The paper's
    dropout acts at each.
    """

    name = "random layers"

    later_matrices: Tensor = field(kw_only=True)  # (depth - 1, width, width)
    later_biases: Tensor = field(kw_only=True)  # (depth - 1, width)

    @classmethod
    def draw(cls, inputs: int, width: int, seed: int, **settings: Any) -> Self:
        first = RandomLayer.draw(inputs, width, seed, **settings)
        seeds = [derive_seed(seed, Stream.MATRIX, layer) for layer in range(1, settings["depth"])]
        matrices = torch.stack([draw_matrix(settings["feature_matrix"], width, width, each) for each in seeds])
        biases = [draw_bias(settings["bias_std"], width, each) for each in seeds]
        stacked = torch.stack([matrices.new_zeros(width) if bias is None else bias for bias in biases])
        return cls(first.matrix, first.activation, bias=first.bias, later_matrices=matrices, later_biases=stacked)

    def from_preactivations(self, values: Tensor, perturb: Callable[[int, Tensor], Tensor] | None = None) -> Tensor:
        for layer, (matrix, bias) in enumerate(zip(self.later_matrices, self.later_biases, strict=True), 1):
            values = product(self.activation.overwriting(values), matrix.to(values.dtype)).add_(bias.to(values.dtype))
            values = values if perturb is None else perturb(layer, values)
        return self.activation.overwriting(values)

    def __call__(self, x: Tensor) -> Tensor:
        return self.from_preactivations(self.preactivations(x))

    @property
    def description(self) -> str:
        return f"depth={1 + len(self.later_matrices)}"
