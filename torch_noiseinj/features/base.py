"""The base class of all feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torch_noiseinj._util.overrides import overridden, owner
from torch_noiseinj.augment.layers import NEEDS_NETWORK, LayerDraw


@dataclass(frozen=True)
class FeatureMap:
    """A frozen function from a batch of inputs to a batch of features, on which the readout is fitted.

    Subclasses are frozen dataclasses. Their fields are float64 tensors or plain values, and are saved with a model.
    """

    name: ClassVar[str]  # the value of the key ``features`` that chooses this map
    settings: ClassVar[tuple[str, ...]] = ()  # the keys of a run that ``draw`` takes, besides the sizes
    is_costly: ClassVar[bool] = False  # whether computing a sample's features takes far longer than fitting to them

    @classmethod
    def draw(cls, inputs: int, width: int, seed: int, **settings: Any) -> Self:
        """Draw a new random map, on the CPU, from ``inputs`` input dimensions to ``width`` features."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of features."""
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        """Return the features (samples, width) of ``x`` (samples, inputs), in the dtype of ``x``."""
        raise NotImplementedError

    def check_layer(self, pattern: str) -> None:
        """Raise ``ValueError`` unless the map is a network with a layer whose name matches the ``pattern``."""
        raise ValueError(f"an augmentation with layer={pattern} {NEEDS_NETWORK}, not {self.description}")

    def with_perturbed_layers(self, x: Tensor, draws: Sequence[LayerDraw]) -> Tensor:
        """Return the features of ``x``, with any ``draws`` applied to the layers that they name."""
        for draw in draws:
            self.check_layer(draw.layer)
        return self(x)

    def narrowed(self, width: int) -> Self:
        """Return the map that has only the first ``width`` features of this one.

        Define this only if the result equals a narrower ``draw`` with the same seed. A run then draws one wide map and
        uses it for all widths.
        """
        raise NotImplementedError

    @classmethod
    def can_be_narrowed(cls) -> bool:
        """Return whether narrower maps of this class can be cut from one wide map, instead of being drawn separately.

        That needs ``narrowed``. A subclass that changes ``draw`` or ``__call__`` must define it anew.
        """
        defining_class = owner(cls, "narrowed")
        return defining_class is not FeatureMap and not overridden(cls, defining_class, ("draw", "__call__"))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def plain_fields(self) -> dict[str, Any]:
        """The fields that are not tensors, by name, as values that JSON can hold."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, Tensor)}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        """Rebuild a saved map from ``fields``, which joins its ``tensors`` and its ``plain_fields``."""
        return cls(**fields)

    def to(self, device: torch.device) -> Self:
        """Return the same map with its tensors on ``device``."""
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def for_saving(self) -> Self:
        """Return this map in the state in which a saved model holds it, with its tensors on the CPU."""
        return self.to(torch.device("cpu"))

    @property
    def description(self) -> str:
        """The words by which messages name this map."""
        return f"features={self.name}"
