"""Feature maps that are not drawn: the inputs themselves, and frozen networks."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from torch_noiseinj._util.overrides import class_of
from torch_noiseinj.activations import ACTIVATIONS, Activation
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.encoders import load_encoder
from torch_noiseinj.features.maps import RandomLayer, check_is_layer, register
from torch_noiseinj.features.network import Network
from torch_noiseinj.features.readout import LinearReadout
from torch_noiseinj.samples.batches import Form


@dataclass(frozen=True)
class Fixed(FeatureMap):
    """The same in every trial. Its features count as their own pre-activations."""

    activation: ClassVar[Activation] = ACTIVATIONS["identity"]

    columns: int

    @property
    def width(self) -> int:
        return self.columns

    def preactivations(self, x: Tensor) -> Tensor:
        return self(x)


def check_preactivations(features: FeatureMap | type[FeatureMap], needed_by: str) -> None:
    if not issubclass(class_of(features), Fixed):
        check_is_layer(features, needed_by)


def with_preactivations(features: FeatureMap, needed_by: str) -> RandomLayer | Fixed:
    check_preactivations(features, needed_by)
    return cast(RandomLayer | Fixed, features)


@register
@dataclass(frozen=True)
class Identity(Fixed):
    name = "identity"

    def __call__(self, x: Tensor) -> Tensor:
        return x.clone()


@register
@dataclass(frozen=True)
class Frozen(Fixed):
    """A user's network. A saved model holds only its ``recipe``, and has no ``network`` until that is followed."""

    name = "network"
    is_costly = True

    form: Form
    network: Network | None
    recipe: dict[str, Any] = field(default_factory=dict)
    weights_hash: str | None = None
    response: list[float] | None = None  # of the network to fixed inputs, which shows settings that are no weights

    @property
    def runner(self) -> Network:
        if self.network is None:
            target = self.recipe.get("_target_")
            how = f"If you trust {target}, name it: --network {target}, or in Python" if target else "Give it again:"
            raise ValueError(f"this model's file cannot bring its network. {how} load_model(path, network=...)")
        return self.network

    def __call__(self, x: Tensor) -> Tensor:
        return self.runner.remembered(x, self.form)

    def checked(self, function: Any) -> Network:
        """The function as a network, if it is the one that the model was fitted with."""
        network = Network(getattr(function, "network", function) if isinstance(function, LinearReadout) else function)
        if self.weights_hash is not None and network.weights_hash not in (None, self.weights_hash):
            raise ValueError(f"{network.name} has other weights than when the model was fitted")
        if self.response is not None and not network.responds_with(self.response, self.form):
            raise ValueError(f"{network.name} gives other features than when the model was fitted; check its settings")
        return network

    def for_saving(self) -> Self:
        return replace(self, response=self.runner.response(self.form))

    def with_network(self, given: Any) -> Self:
        return replace(self, network=self.checked(given))

    @property
    def plain_fields(self) -> dict[str, Any]:
        dtype = None if self.form.dtype is None else str(self.form.dtype).removeprefix("torch.")
        fields = {name: getattr(self, name) for name in ("columns", "recipe", "weights_hash", "response")}
        return fields | {"form": [self.form.shape, dtype]}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        shape, dtype = fields["form"]
        fields = fields | {"form": Form(tuple(shape), dtype and getattr(torch, dtype)), "network": None}
        return cls(**fields)


@register
@dataclass(frozen=True)
class Pretrained(Frozen):
    name = "pretrained"

    @functools.cached_property
    def runner(self) -> Network:
        return self.network or self.checked(load_encoder(**self.recipe))
