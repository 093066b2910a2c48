"""The feature maps that runs know by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.overrides import class_of, overridden
from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.activations import Activation, get_activation
from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.features.base import FeatureMap

Kind = TypeVar("Kind", bound=type[FeatureMap])

FEATURE_MAPS: dict[str, type[FeatureMap]] = choices_of("features")
MATRICES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = choices_of("feature_matrix")
MATRICES |= {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-math.sqrt(3), math.sqrt(3), shape),
}


def register(kind: Kind) -> Kind:
    FEATURE_MAPS[kind.name] = kind
    return kind


def feature_settings() -> set[str]:
    """The swept keys that only some feature maps have a use for."""
    return {key for kind in FEATURE_MAPS.values() for key in kind.settings}


def draw_matrix(kind: str, in_features: int, num_features: int, seed: int) -> Tensor:
    """F with entries of variance 1/in_features. A narrower F is the leading columns of a wider one."""
    check_choice("matrix", kind, MATRICES)
    check_memory(16 * in_features * num_features, CPU, f"lower num_features={num_features}")
    columns = MATRICES[kind](numpy_stream(seed, Stream.MATRIX), (num_features, in_features))
    return torch.from_numpy(columns).T.contiguous().div_(math.sqrt(in_features))


def draw_bias(std: float, num_features: int, seed: int) -> Tensor | None:
    """b with Gaussian entries, or ``None`` at ``std`` 0. A shorter b is the start of a longer one."""
    return torch.from_numpy(std * numpy_stream(seed, Stream.BIAS).standard_normal(num_features)) if std else None


@register
@dataclass(frozen=True)
class RandomLayer(FeatureMap):
    """σ(xF + b); the paper has no b. Dropout of pre-activations, the exact limit and the theory need this form."""

    name = "random"
    settings = ("activation", "feature_matrix", "bias_std")

    matrix: Tensor
    activation: Activation
    bias: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def draw(cls, inputs: int, width: int, seed: int, **settings: Any) -> Self:
        matrix = draw_matrix(settings["feature_matrix"], inputs, width, seed)
        return cls(matrix, get_activation(settings["activation"]), bias=draw_bias(settings["bias_std"], width, seed))

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def preactivations(self, x: Tensor) -> Tensor:
        values = product(x, self.matrix.to(x.dtype))
        return values if self.bias is None else values.add_(self.bias.to(x.dtype))

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation.overwriting(self.preactivations(x))

    @property
    def plain_fields(self) -> dict[str, Any]:
        return super().plain_fields | {"activation": self.activation.name}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        return super().restored(fields | {"activation": get_activation(fields["activation"])})

    def narrowed(self, width: int) -> Self:
        bias = None if self.bias is None else self.bias[:width]
        return replace(self, matrix=self.matrix[:, :width].contiguous(), bias=bias)


def is_layer(features: FeatureMap | type[FeatureMap]) -> bool:
    """Whether the features are σ(xF + b), and nothing else."""
    behaviour = "draw", "preactivations", "__call__"
    return issubclass(class_of(features), RandomLayer) and not overridden(features, RandomLayer, behaviour)


def check_is_layer(features: FeatureMap | type[FeatureMap], needed_by: str) -> None:
    if not is_layer(features):
        name = f"features={features.name}" if isinstance(features, type) else features.description
        raise ValueError(f"{needed_by} needs features of the form σ(xF), so it cannot be used with {name}")


def as_layer(features: FeatureMap, needed_by: str) -> RandomLayer:
    check_is_layer(features, needed_by)
    return cast(RandomLayer, features)
