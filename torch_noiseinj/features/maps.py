"""The registry of feature maps, and the random layer σ(xF + b)."""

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
from torch_noiseinj.features.saved_activation import restored_activation, stored_activation

MapClass = TypeVar("MapClass", bound=type[FeatureMap])

FEATURE_MAPS: dict[str, type[FeatureMap]] = choices_of("features")
# The distributions of the entries of F. Each has mean 0 and variance 1.
MATRICES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = choices_of("feature_matrix")
MATRICES |= {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-math.sqrt(3), math.sqrt(3), shape),
}
_BYTES_PER_DRAWN_ENTRY = 16  # F is float64, and is held twice while it is transposed


def register(map_class: MapClass) -> MapClass:
    """Make a feature map available to runs as ``features=NAME``. Use this as a class decorator."""
    FEATURE_MAPS[map_class.name] = map_class
    return map_class


def feature_settings() -> set[str]:
    """Return the keys of a run, such as ``activation``, that any registered feature map takes as its settings."""
    return {key for map_class in FEATURE_MAPS.values() for key in map_class.settings}


def draw_matrix(kind: str, in_features: int, num_features: int, seed: int) -> Tensor:
    """Draw the random feature matrix F, of shape (in_features, num_features), in float64 on the CPU.

    Its entries have the distribution ``kind`` and the variance 1/in_features. With the same seed, a narrower F is the
    leading columns of a wider one.
    """
    check_choice("matrix", kind, MATRICES)
    check_memory(_BYTES_PER_DRAWN_ENTRY * in_features * num_features, CPU, f"lower num_features={num_features}")
    # Drawing one column after another is what makes a narrower F the start of a wider one.
    columns = MATRICES[kind](numpy_stream(seed, Stream.MATRIX), (num_features, in_features))
    return torch.from_numpy(columns).T.contiguous().div_(math.sqrt(in_features))


def draw_bias(std: float, num_features: int, seed: int) -> Tensor | None:
    """Draw the random layer's bias b, with Gaussian entries of the standard deviation ``std``.

    The result is ``None`` if ``std`` is 0. With the same seed, a shorter b is the start of a longer one.
    """
    return torch.from_numpy(std * numpy_stream(seed, Stream.BIAS).standard_normal(num_features)) if std else None


@register
@dataclass(frozen=True)
class RandomLayer(FeatureMap):
    """The random features σ(xF + b), with a fixed random matrix F, an activation σ and an optional bias b.

    The paper has no bias. Dropout of pre-activations, the exact fit for infinitely many copies and the theory rely on
    this form.
    """

    name = "random"
    settings = ("activation", "feature_matrix", "bias_std", "depth")

    matrix: Tensor
    activation: Activation
    bias: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def draw(cls, inputs: int, width: int, seed: int, **settings: Any) -> Self:
        """Draw a layer of ``width`` features, with the matrix, the activation and the bias that ``settings`` name."""
        matrix = draw_matrix(settings["feature_matrix"], inputs, width, seed)
        return cls(matrix, get_activation(settings["activation"]), bias=draw_bias(settings["bias_std"], width, seed))

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def preactivations(self, x: Tensor) -> Tensor:
        """Return xF + b, the values before the activation."""
        values = product(x, self.matrix.to(x.dtype))
        return values if self.bias is None else values.add_(self.bias.to(x.dtype))

    def from_preactivations(self, values: Tensor, perturb: Callable[[int, Tensor], Tensor] | None = None) -> Tensor:
        """Return the features for these pre-activations, which may be overwritten.

        A map with further layers passes the number and the pre-activations of each to ``perturb``.
        """
        return self.activation.overwriting(values)

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation.overwriting(self.preactivations(x))

    @property
    def plain_fields(self) -> dict[str, Any]:
        """The fields that a saved model stores as JSON, with a record of the activation in place of its code."""
        return super().plain_fields | {"activation": stored_activation(self.activation, self.matrix)}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        """Rebuild the layer from its saved fields. A user's activation is missing until it is given again."""
        return super().restored(fields | {"activation": restored_activation(fields["activation"])})

    def narrowed(self, width: int) -> Self:
        """Return the layer that has only the first ``width`` features of this one."""
        bias = None if self.bias is None else self.bias[:width]
        return replace(self, matrix=self.matrix[:, :width].contiguous(), bias=bias)


def is_layer(features: FeatureMap | type[FeatureMap]) -> bool:
    """Return whether a feature map, or its class, is exactly σ(xF + b): a ``RandomLayer`` with unchanged behaviour."""
    if not issubclass(class_of(features), RandomLayer):
        return False
    return not overridden(features, RandomLayer, ("draw", "preactivations", "__call__"))


def check_is_layer(features: FeatureMap | type[FeatureMap], needed_by: str) -> None:
    """Raise a ``ValueError`` unless the feature map is exactly σ(xF + b). ``needed_by`` names what requires that."""
    if not is_layer(features):
        name = f"features={features.name}" if isinstance(features, type) else features.description
        name = name.replace("features=random layers", "a depth above 1")
        raise ValueError(
            f"{needed_by} needs features of the form σ(xF), one random layer as with features=random, so it cannot be "
            f"used with {name}"
        )


def as_layer(features: FeatureMap, needed_by: str) -> RandomLayer:
    """Return ``features`` typed as a ``RandomLayer``, after checking that it is one, as ``needed_by`` requires."""
    check_is_layer(features, needed_by)
    return cast(RandomLayer, features)
