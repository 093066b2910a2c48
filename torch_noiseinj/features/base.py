"""What a feature map gives: the features of a batch, and optionally narrower maps."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torch_noiseinj._util.overrides import overridden, owner


@dataclass(frozen=True)
class FeatureMap:
    """Base class. Its fields are float64 tensors or plain values, and are saved with a model."""

    name: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = ()  # the keys of a run that ``draw`` takes, besides the sizes
    is_costly: ClassVar[bool] = False  # whether a row costs far more than its part in a fit

    @classmethod
    def draw(cls, inputs: int, width: int, seed: int, **settings: Any) -> Self:
        """A new map on the CPU."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        """From (rows, inputs) to (rows, width), in the dtype of ``x``."""
        raise NotImplementedError

    def narrowed(self, width: int) -> Self:
        """The leading features. Defining this claims that they equal a narrower ``draw`` with the same seed."""
        raise NotImplementedError

    @classmethod
    def nests(cls) -> bool:
        """Whether one map can serve all narrower widths."""
        source = owner(cls, "narrowed")
        return source is not FeatureMap and not overridden(cls, source, ("draw", "__call__"))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def plain_fields(self) -> dict[str, Any]:
        """The other fields, as values that JSON can hold."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, Tensor)}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> Self:
        """From its ``tensors`` and ``plain_fields``."""
        return cls(**fields)

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def for_saving(self) -> Self:
        """The map as a saved model holds it."""
        return self.to(torch.device("cpu"))

    @property
    def description(self) -> str:
        """How a message names this map."""
        return f"features={self.name}"
