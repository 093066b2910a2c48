"""What the models share: a linear readout of frozen features."""

from typing import Any

import torch
from torch import Tensor, nn


class LinearReadout(nn.Module):
    """Base class. ``readout`` is the only parameter. The buffer ``readout_bias`` is a fit's intercept, or ``None``."""

    readout: nn.Parameter
    readout_bias: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("readout_bias", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("readout_bias", None)  # which a pickle in format 1 lacks

    def features(self, x: Any, augmentation: Any = None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Any, augmentation: Any = None) -> Tensor:
        outputs = self.features(x, augmentation) @ self.readout
        return outputs if self.readout_bias is None else outputs + self.readout_bias

    def set_readout(self, weights: Tensor) -> None:
        """Replace the readout's values and shape, and remove the intercept. Optimisers keep the parameter."""
        self.readout.data = weights.detach().to(self.readout, copy=True).contiguous()
        self.readout.grad = None
        self.readout_bias = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "readout" in state_dict:  # the stored model has an intercept or not, whatever this one has
            stored = state_dict.get(prefix + "readout_bias")
            self.readout_bias = None if stored is None else torch.zeros_like(stored).to(self.readout)
        super()._load_from_state_dict(state_dict, prefix, *args)
