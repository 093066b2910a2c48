"""The feature map of a user's model. What the model overrides is used, or refused by name."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_noiseinj.activations import get_activation
from torch_noiseinj.claims import overridden
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.maps import RandomLayer
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.modules import in_mode

_PROBE_ROWS = 64


@dataclass(frozen=True)
class OwnFeatures(FeatureMap):
    """Whatever the model's own ``features`` returns in eval mode."""

    model: RandomFeatures
    columns: int

    @property
    def width(self) -> int:
        return self.columns

    def __call__(self, x: Tensor) -> Tensor:
        return _own_features(self.model, x)

    @property
    def description(self) -> str:
        return f"{type(self.model).__name__}, which overrides features"


def _own_features(model: RandomFeatures, x: Tensor) -> Tensor:
    with in_mode(model, training=False), torch.no_grad():
        features = model.features(x.to(model.F.dtype, copy=True))
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
        raise ValueError(f"{type(model).__name__}.features must return a tensor with one row for each sample")
    return features.to(x.dtype)


def _close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    reach = torch.finfo(dtype).eps ** 0.5 * float(expected.nan_to_num().abs().max())
    return found.shape == expected.shape and torch.allclose(found.to(expected), expected, 0, reach, equal_nan=True)


def _check_rowwise(model: RandomFeatures, x: Tensor, features: Tensor) -> None:
    half = (len(x) + 1) // 2
    if not _close(_own_features(model, x[:half]), features[:half], model.F.dtype):
        raise ValueError(
            f"{type(model).__name__}.features is random in eval mode, or depends on the other rows of a batch. The "
            "fits make the features a batch at a time, so they must depend on each sample alone"
        )


def _check_linear(model: RandomFeatures, x: Tensor, changed: list[str]) -> None:
    """A ``forward`` that only logs or checks is harmless, so it is judged by what it returns."""
    features = _own_features(model, x).to(model.F.dtype)
    ramp = torch.linspace(-300, 1000, features.shape[1], dtype=features.dtype, device=features.device)
    readout = ramp.outer(ramp.new_ones(model.readout[0].numel())).view(len(ramp), *model.readout.shape[1:])
    with in_mode(model, training=False), torch.no_grad():
        for each in (readout, torch.zeros_like(readout)):
            outputs = torch.func.functional_call(model, {"readout": each}, (x.to(model.F.dtype, copy=True),))
            if not (isinstance(outputs, Tensor) and _close(outputs, features @ each, model.F.dtype)):
                raise ValueError(
                    f"{type(model).__name__} overrides {' and '.join(changed)}, and its output is not features(x) @ "
                    "readout, which is what the fits train. Override features instead, or transform the output "
                    "outside the model"
                )


def features_of(model: RandomFeatures, x: Tensor) -> FeatureMap:
    """The model's feature map. An override is tried out on the first rows of ``x``."""
    x = x[:_PROBE_ROWS]
    features: FeatureMap = RandomLayer(model.F.double(), get_activation(model.activation))
    if overridden(model, RandomFeatures, ["features"]):
        sample = _own_features(model, x)
        _check_rowwise(model, x, sample)
        features = OwnFeatures(model, sample.shape[1])
    if changed := overridden(model, RandomFeatures, ["__call__", "forward"]):
        _check_linear(model, x, changed)
    return features


def layer_of(model: RandomFeatures, needed_by: str) -> RandomLayer:
    """The model's σ(xF), for work that knows no other features."""
    if overridden(model, RandomFeatures, ["features"]):
        raise ValueError(f"{needed_by} needs features of the form σ(xF), but {type(model).__name__} overrides features")
    return RandomLayer(model.F.double(), get_activation(model.activation))
