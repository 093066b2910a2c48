"""The feature map of a user's model. What the model overrides is used, or refused by name."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from torch_noiseinj._util.modules import in_mode, seeded
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj.activations import get_activation
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.errors import AssumptionWarning
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.frozen import Frozen, Identity
from torch_noiseinj.features.maps import RandomLayer
from torch_noiseinj.features.network import is_close
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.samples.batches import Form

_PROBE_ROWS = 64


@dataclass(frozen=True)
class OwnFeatures(FeatureMap):
    """Whatever the model's own ``features`` returns in eval mode."""

    model: RandomFeatures
    columns: int
    shape: tuple[int, ...]  # of a sample

    @property
    def width(self) -> int:
        return self.columns

    def __call__(self, x: Tensor) -> Tensor:
        return _own_features(self.model, x.view(-1, *self.shape))

    @property
    def description(self) -> str:
        return f"{type(self.model).__name__}, which overrides features"


class ThroughModel(Augmentation):
    """An augmentation as a model's own ``features`` applies it. It leads from the inputs to the features."""

    stage = "whole"
    level_name = "level"

    def __init__(self, model: RandomFeatures, augmentation: Augmentation) -> None:
        super().__init__(1.0)
        self._title = f"{augmentation.title} in {type(model).__name__}, which overrides features,"
        self.features = lambda x: _own_features(model, x, augmentation)  # hidden from train() and eval()

    @property
    def title(self) -> str:
        return self._title

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.features(values)


def _call(model: RandomFeatures, method: Callable[..., Any], x: Tensor, *augmentation: Augmentation | None) -> Any:
    """Given an augmentation, the model itself is in training mode, so that it applies it. Its parts never are."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(in_mode(model, training=False))
        model.training = bool(augmentation)
        for each in filter(None, augmentation):
            stack.enter_context(in_mode(each, training=True))
        return method(x.to(model.F.dtype, copy=True), *augmentation)


def _takes_augmentation(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    return True


def _own_features(model: RandomFeatures, x: Tensor, *augmentation: Augmentation | None) -> Tensor:
    features = _call(model, model.features, x, *augmentation)
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
        raise ValueError(f"{type(model).__name__}.features must return a tensor with one row for each sample")
    return features.to(x.dtype)


def _check_rowwise(model: RandomFeatures, x: Tensor, features: Tensor) -> None:
    half = (len(x) + 1) // 2
    if not is_close(_own_features(model, x[:half]), features[:half], model.F.dtype):
        raise ValueError(
            f"{type(model).__name__}.features is random in eval mode, or depends on the other rows of a batch. The "
            "fits make the features a batch at a time, so they must depend on each sample alone"
        )


def _check_linear(
    model: RandomFeatures, x: Tensor, changed: list[str], intercept: bool, *augmentation: Augmentation
) -> None:
    """A ``forward`` that only logs or checks is harmless, so it is judged by what it returns."""
    with seeded(x.device, 0):
        features = _own_features(model, x, *augmentation).to(model.F.dtype)
    ramp = torch.linspace(-300, 1000, features.shape[1], dtype=features.dtype, device=features.device)
    readout = ramp.outer(ramp.new_ones(model.readout[0].numel())).view(len(ramp), *model.readout.shape[1:])

    def matches(readout: Tensor) -> bool:
        offset = torch.full_like(readout[0], 700) if intercept else None
        state: dict[str, Any] = {"readout": readout, "readout_bias": offset}
        with seeded(x.device, 0):
            outputs = _call(model, lambda *given: functional_call(model, state, given), x, *augmentation)
        return isinstance(outputs, Tensor) and is_close(outputs, features @ readout + 700 * intercept, model.F.dtype)

    if not (matches(readout) and matches(torch.zeros_like(readout))):
        raise ValueError(
            f"{type(model).__name__} overrides {' and '.join(changed)}, and its output is not "
            f"features(x, augmentation) @ readout{' + readout_bias' if intercept else ''}, which is what the fits "
            "train. Override features instead, or transform the output outside the model"
        )


def _applies(model: RandomFeatures, x: Tensor, augmentation: Augmentation) -> bool:
    """Whether the model's own ``features`` does anything with an augmentation."""

    def under(each: Augmentation | None) -> Tensor:
        with seeded(x.device, 0):
            return _own_features(model, x, each)

    return _takes_augmentation(model.features) and not torch.equal(under(augmentation), under(None))


def _layer(model: RandomFeatures) -> RandomLayer:
    bias = None if model.feature_bias is None else model.feature_bias.double()
    return RandomLayer(model.F.double(), get_activation(model.activation), bias=bias)


def features_of(
    model: RandomFeatures, x: Tensor, augmentation: Augmentation | None, intercept: bool
) -> tuple[FeatureMap, Augmentation | None]:
    """The model's feature map, and the augmentation as the model applies it. Overrides are tried out on ``x``."""
    x = x[:_PROBE_ROWS]
    if changed := overridden(model, RandomFeatures, ["__call__", "forward"]):
        _check_linear(model, x, changed, intercept)
        if augmentation is not None and _takes_augmentation(model.forward) and _takes_augmentation(model.features):
            _check_linear(model, x, changed, intercept, augmentation)
    if not overridden(model, RandomFeatures, ["features"]):
        return _layer(model), augmentation
    sample = _own_features(model, x)
    _check_rowwise(model, x, sample)
    if augmentation is not None and _applies(model, x, augmentation):
        augmentation = ThroughModel(model, augmentation)
    return OwnFeatures(model, sample.shape[1], x.shape[1:]), augmentation


def frozen_features_of(model: FrozenFeatures, rows: Tensor, form: Form) -> FeatureMap:
    if changed := overridden(model, FrozenFeatures, ["__call__", "forward", "features"]):
        raise ValueError(
            f"{type(model).__name__} overrides {' and '.join(changed)}, which the fits would not see. Put that code "
            "into its network instead"
        )
    network = model.runner()
    return Identity(rows.shape[1]) if network is None else Frozen(network.checked_width(rows, form), form, network)


def layer_of(model: RandomFeatures, needed_by: str) -> RandomLayer:
    """The model's σ(xF), for work that rests on the theory, which knows no other features."""
    if not isinstance(model, RandomFeatures):
        raise ValueError(f"{needed_by} needs RandomFeatures, got {type(model).__name__}")
    if overridden(model, RandomFeatures, ["features"]):
        raise ValueError(f"{needed_by} needs features of the form σ(xF), but {type(model).__name__} overrides features")
    if model.feature_bias is not None:
        message = f"{needed_by} assumes features without a bias; for the paper's model set bias_std=0"
        warnings.warn(message, AssumptionWarning, stacklevel=3)
    return _layer(model)
