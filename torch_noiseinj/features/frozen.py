"""Feature maps that are not drawn at random: the inputs themselves, and frozen networks."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import safetensors.torch
import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.modules import module_of
from torch_noiseinj._util.overrides import class_of
from torch_noiseinj.activations import ACTIVATIONS, Activation
from torch_noiseinj.augment.layers import LayerDraw
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.encoders import load_encoder
from torch_noiseinj.features.hooks import matching_layers
from torch_noiseinj.features.maps import RandomLayer, check_is_layer, register
from torch_noiseinj.features.network import Network, responses_agree
from torch_noiseinj.features.readout import LinearReadout
from torch_noiseinj.samples.batches import Form


@dataclass(frozen=True)
class Fixed(FeatureMap):
    """Base class of the feature maps that are not drawn at random, and so are the same in every trial.

    They count as having the identity as their activation, so an augmentation of the pre-activations acts on the
    features.
    """

    activation: ClassVar[Activation] = ACTIVATIONS["identity"]

    columns: int  # the number of features

    @property
    def width(self) -> int:
        """The number of features."""
        return self.columns

    def preactivations(self, x: Tensor) -> Tensor:
        """Return the features of ``x``, which are their own pre-activations, since the activation is the identity."""
        return self(x)

    def from_preactivations(self, values: Tensor, perturb: Any = None) -> Tensor:
        return values


def check_preactivations(features: FeatureMap | type[FeatureMap], needed_by: str) -> None:
    """Raise a ``ValueError`` unless the feature map has pre-activations: it must be σ(xF + b), or a ``Fixed`` map.

    ``needed_by`` names the method or the setting that needs them, for the message.
    """
    if not issubclass(class_of(features), Fixed):
        check_is_layer(features, needed_by)


def with_preactivations(features: FeatureMap, needed_by: str) -> RandomLayer | Fixed:
    """Return ``features`` unchanged, after checking that it has the pre-activations which ``needed_by`` needs."""
    check_preactivations(features, needed_by)
    return cast(RandomLayer | Fixed, features)


@register
@dataclass(frozen=True)
class Identity(Fixed):
    """The features are the inputs themselves, so the model is linear."""

    name = "identity"

    def __call__(self, x: Tensor) -> Tensor:
        return x.clone()


def form_as_json(form: Form) -> tuple[tuple[int, ...], str | None]:
    """Return a sample's form as a saved model stores it: its shape, and the name of its dtype."""
    return tuple(form.shape), None if form.dtype is None else str(form.dtype).removeprefix("torch.")


def form_from_json(stored: Any) -> Form:
    """Rebuild a sample's form from the result of ``form_as_json``."""
    shape, dtype_name = stored
    return Form(tuple(shape), dtype_name and getattr(torch, dtype_name))


def _packed_state(function: Any) -> Tensor:
    """Return the state dict of a module, or of a bound method's module, as the bytes of a safetensors file."""
    state = required("a trained module", module_of(function)).state_dict()
    # Each tensor is copied, since safetensors refuses tied weights.
    packed = safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in state.items()})
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _with_state(function: Any, packed_state: Tensor) -> Any:
    """Return a copy of a module, or of its bound method, with the weights and buffers in ``packed_state``."""
    duplicate = copy.deepcopy(function)
    if (module := module_of(duplicate)) is None:
        raise ValueError("the model holds the weights of a trained network, so it needs an nn.Module to load them into")
    try:
        module.load_state_dict(safetensors.torch.load(packed_state.numpy().tobytes()))
    except RuntimeError as error:
        raise ValueError(f"the network has other layers than the one that was trained: {error}") from None
    return duplicate


@register
@dataclass(frozen=True)
class Frozen(Fixed):
    """The features are the outputs of a user's frozen network.

    A saved model does not hold the network. After loading, ``network`` is ``None`` until ``with_network`` supplies it.
    If the network was trained, the model holds its new weights, and loads them into a copy of the one that it is given.
    """

    name = "network"
    is_costly = True

    form: Form  # the shape and the dtype in which the network takes a sample
    network: Network | None
    recipe: dict[str, Any] = field(default_factory=dict)  # the configuration that built the network
    weights_hash: str | None = None
    # Some features of fixed inputs. They reveal a change that is not in the weights, such as a LeakyReLU's slope.
    response: list[float] | None = None
    is_trained: bool = False  # whether the network is a copy of the user's that has been trained further
    trained_state: Tensor | None = None  # in a saved model: that copy's state dict, as the bytes of a safetensors file

    @property
    def runner(self) -> Network:
        """The network that computes the features. A loaded model that still lacks it raises a ``ValueError``."""
        if self.network is not None:
            return self.network
        if target := self.recipe.get("_target_"):
            raise ValueError(
                f"the saved model does not include its network, and for safety does not import {target} by itself. If "
                f"you trust that code, name it: --network {target}, or in Python load_model(path, network=...)"
            )
        raise ValueError(
            "the saved model does not include the network that it was fitted with. Give it again: "
            "load_model(path, network=...)"
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Return the network's features of the flat rows ``x``, from its cache where it has seen them before."""
        return self.runner.remembered(x, self.form)

    def check_layer(self, pattern: str) -> None:
        matching_layers(self.runner.function, pattern)

    def with_perturbed_layers(self, x: Tensor, draws: Sequence[LayerDraw]) -> Tensor:
        return self.runner.remembered(x, self.form, draws)

    def checked(self, function: Any) -> Network:
        """Wrap ``function`` as a ``Network``, after checking that it has the same weights and outputs as at the fit."""
        if isinstance(function, LinearReadout):  # of a whole model, only the network is wanted
            function = getattr(function, "network", function)
        network = Network(function if self.trained_state is None else _with_state(function, self.trained_state))
        if self.weights_hash is not None and network.weights_hash not in (None, self.weights_hash):
            raise ValueError(
                f"{network.name} has other weights than when the model was fitted. Give it the original weights and "
                "dtype, or fit the model again"
            )
        if self.response is not None and not responses_agree(network.response(self.form), self.response):
            raise ValueError(
                f"{network.name} gives other features than when the model was fitted. Build it with the same settings "
                "as then, or fit the model again"
            )
        return network

    def for_saving(self) -> Self:
        """Return this map with its ``response`` recorded: the network's features of a few fixed inputs.

        After the model is loaded, they show whether the network that it is given is the right one.
        """
        saved = replace(self, response=self.runner.response(self.form))
        if not self.is_trained:
            return saved
        return replace(saved, weights_hash=self.runner.weights_hash, trained_state=_packed_state(self.runner.function))

    def with_network(self, function: Any) -> Self:
        """Return this map with ``function`` as its network, which must be the one that the model was fitted with."""
        return replace(self, network=self.checked(function))

    @property
    def plain_fields(self) -> dict[str, Any]:
        """The fields that a saved model stores as JSON. The network itself is left out."""
        fields = {name: getattr(self, name) for name in ("columns", "recipe", "weights_hash", "response")}
        return fields | {"form": form_as_json(self.form)}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        """Rebuild the map from its stored ``plain_fields``. It has no network yet."""
        rebuilt = {"form": form_from_json(fields["form"]), "network": None, "is_trained": "trained_state" in fields}
        return super().restored(fields | rebuilt)


@register
@dataclass(frozen=True)
class Pretrained(Frozen):
    """The features are those of an encoder from Hugging Face, which a saved model loads again by its name."""

    name = "pretrained"

    @functools.cached_property
    def runner(self) -> Network:
        """The encoder. In a loaded model it is loaded on first use, and checked to be the same as at the fit."""
        return self.network or self.checked(load_encoder(**self.recipe))
