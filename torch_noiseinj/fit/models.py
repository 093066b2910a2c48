"""The feature map of a user's model, which may be a subclass that overrides some methods.

The fits train features(x) @ readout. So an overridden ``features`` is used as it is, and an overridden ``forward`` is
tried out on a few samples, and refused if it computes anything else.
"""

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
from torch_noiseinj.augment.base import InputsToFeatures
from torch_noiseinj.errors import AssumptionWarning
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.frozen import Frozen, Identity
from torch_noiseinj.features.maps import RandomLayer
from torch_noiseinj.features.network import is_close
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.samples.batches import Form

_PROBE_SAMPLES = 64  # on which a subclass's methods are tried out
# The readout and the intercept with which ``forward`` is tried out. The exact values do not matter. They are large, so
# that clipping or squashing the output shows; and of both signs but not symmetric, so that the terms do not cancel.
_PROBE_READOUT_RANGE = -300, 1000
_PROBE_INTERCEPT = 700


@dataclass(frozen=True)
class OwnFeatures(FeatureMap):
    """The feature map of a model that overrides ``features``: whatever that method returns in eval mode."""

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


def _call_in_fit_mode(
    model: RandomFeatures, method: Callable[..., Any], x: Tensor, *augmentation: Augmentation | None
) -> Any:
    """Call ``method(x, *augmentation)`` without gradients, on a copy of ``x``, with all submodules in eval mode.

    ``augmentation`` is one argument or none, since a subclass's method may not take one. If it is passed, it and the
    model itself are in training mode, so that the model applies it. All modes are restored afterwards.
    """
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(in_mode(model, training=False))
        model.training = len(augmentation) > 0
        for module in filter(None, augmentation):  # the argument may be None
            stack.enter_context(in_mode(module, training=True))
        return method(x.to(model.F.dtype, copy=True), *augmentation)


def _takes_augmentation(method: Callable[..., Any]) -> bool:
    """Whether ``method`` accepts a second positional argument, as ``features(x, augmentation)`` does."""
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    return True


def _own_features(model: RandomFeatures, x: Tensor, *augmentation: Augmentation | None) -> Tensor:
    """Return ``model.features(x, *augmentation)`` in the dtype of ``x``, checking that it has a row per sample."""
    features = _call_in_fit_mode(model, model.features, x, *augmentation)
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
        raise ValueError(f"{type(model).__name__}.features must return a 2-D tensor with one row for each sample")
    return features.to(x.dtype)


def _check_rows_are_independent(model: RandomFeatures, x: Tensor, features: Tensor) -> None:
    """Raise ``ValueError`` unless the first half of ``x`` gets the same ``features`` alone as in the whole batch."""
    half = (len(x) + 1) // 2
    if not is_close(_own_features(model, x[:half]), features[:half], model.F.dtype):
        raise ValueError(
            f"{type(model).__name__}.features is random in eval mode, or depends on the other rows of a batch. The "
            "fits make the features a batch at a time, so change it to depend on each sample alone"
        )


def _probe_readout(model: RandomFeatures, features: Tensor) -> Tensor:
    """Return a readout for trying out the model: large weights that rise evenly over the features, for each output."""
    width, output_shape = features.shape[1], model.readout.shape[1:]
    ramp = torch.linspace(*_PROBE_READOUT_RANGE, width, dtype=features.dtype, device=features.device)
    return ramp.outer(ramp.new_ones(output_shape.numel())).view(width, *output_shape)


def _check_forward_is_linear(
    model: RandomFeatures, x: Tensor, overrides: list[str], intercept: bool, *augmentation: Augmentation
) -> None:
    """Raise ``ValueError`` unless calling the model on ``x`` gives features @ readout, plus any intercept.

    ``overrides`` names the methods that the model's class overrides. One that only logs or checks is harmless, so the
    model is judged by what it returns: once with a large readout, and once with zeros, where a small added term shows.
    The model's own parameters stay as they are.
    """
    with seeded(x.device, 0):
        features = _own_features(model, x, *augmentation).to(model.F.dtype)

    def is_linear_with(readout: Tensor) -> bool:
        bias = torch.full_like(readout[0], _PROBE_INTERCEPT) if intercept else None
        parameters: dict[str, Any] = {"readout": readout, "readout_bias": bias}
        with seeded(x.device, 0):  # the same seed gives the same perturbation as in ``features``
            outputs = _call_in_fit_mode(model, lambda *args: functional_call(model, parameters, args), x, *augmentation)
        expected = features @ readout + (_PROBE_INTERCEPT if intercept else 0)
        return isinstance(outputs, Tensor) and is_close(outputs, expected, model.F.dtype)

    large_readout = _probe_readout(model, features)
    if not (is_linear_with(large_readout) and is_linear_with(torch.zeros_like(large_readout))):
        raise ValueError(
            f"{type(model).__name__} overrides {' and '.join(overrides)}, and its output is not "
            f"features(x, augmentation) @ readout{' + readout_bias' if intercept else ''}, which is what the fits "
            "train. Override features instead, or transform the output outside the model"
        )


def _applies_augmentation(model: RandomFeatures, x: Tensor, augmentation: Augmentation) -> bool:
    """Whether the model's own ``features`` gives another result on ``x`` with the augmentation than without."""

    def features_with(argument: Augmentation | None) -> Tensor:
        with seeded(x.device, 0):
            return _own_features(model, x, argument)

    return _takes_augmentation(model.features) and not torch.equal(features_with(augmentation), features_with(None))


def _layer(model: RandomFeatures) -> RandomLayer:
    """Return the model's σ(xF + b) as a float64 feature map."""
    bias = None if model.feature_bias is None else model.feature_bias.double()
    return RandomLayer(model.F.double(), get_activation(model.activation), bias=bias)


def features_of(
    model: RandomFeatures, x: Tensor, augmentation: Augmentation | None, intercept: bool
) -> tuple[FeatureMap, Augmentation | None]:
    """Return the model's feature map, and the augmentation in the form in which the fits must apply it.

    Methods that a subclass overrides are tried out on a few samples of ``x``, and raise ``ValueError`` if the fits
    could not honour them. If the model's own ``features`` applies the augmentation, the returned one goes through that.
    """
    x = x[:_PROBE_SAMPLES]
    if overrides := overridden(model, RandomFeatures, ["__call__", "forward"]):
        _check_forward_is_linear(model, x, overrides, intercept)
        if augmentation is not None and _takes_augmentation(model.forward) and _takes_augmentation(model.features):
            _check_forward_is_linear(model, x, overrides, intercept, augmentation)
    if not overridden(model, RandomFeatures, ["features"]):
        return _layer(model), augmentation
    features = _own_features(model, x)
    _check_rows_are_independent(model, x, features)
    if augmentation is not None and _applies_augmentation(model, x, augmentation):
        original = augmentation
        title = f"{original.title} in {type(model).__name__}, which overrides features,"
        augmentation = InputsToFeatures(lambda batch: _own_features(model, batch, original), title)
    return OwnFeatures(model, features.shape[1], x.shape[1:]), augmentation


def frozen_features_of(model: FrozenFeatures, rows: Tensor, form: Form) -> FeatureMap:
    """Return the feature map of the model's network, or the identity if it has none. ``rows`` are flat samples."""
    if overrides := overridden(model, FrozenFeatures, ["__call__", "forward", "features"]):
        raise ValueError(
            f"{type(model).__name__} overrides {' and '.join(overrides)}, but the fits call only its network. Put that "
            "code into the network instead"
        )
    network = model.runner()
    return Identity(rows.shape[1]) if network is None else Frozen(network.checked_width(rows, form), form, network)


def layer_of(model: RandomFeatures, needed_by: str) -> RandomLayer:
    """Return the model's σ(xF) for a function that rests on the theory, which covers no other features.

    Other models are refused, and a bias gives a warning. The messages name the function ``needed_by``.
    """
    if not isinstance(model, RandomFeatures):
        raise ValueError(f"{needed_by} needs RandomFeatures, got {type(model).__name__}")
    if overridden(model, RandomFeatures, ["features"]):
        raise ValueError(f"{needed_by} needs features of the form σ(xF), but {type(model).__name__} overrides features")
    if model.feature_bias is not None:
        message = f"{needed_by} assumes features without a bias; for the paper's model set bias_std=0"
        warnings.warn(message, AssumptionWarning, stacklevel=3)
    return _layer(model)
