"""The base class of the public models: a linear readout of frozen features."""

from typing import Any

import torch
from torch import Tensor, nn


class LinearReadout(nn.Module):
    """Base class of the models x ↦ features(x) @ readout + readout_bias.

    ``readout`` is the only parameter. The buffer ``readout_bias`` is the intercept of a fit, or ``None`` without one.
    """

    readout: nn.Parameter
    readout_bias: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("readout_bias", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled model, and give it an empty ``readout_bias`` if it has none."""
        super().__setstate__(state)
        self._buffers.setdefault("readout_bias", None)  # a pickle in format 1 lacks this buffer

    def features(self, x: Any, augmentation: Any = None) -> Tensor:
        """Return the features of the batch ``x``. In training mode, ``augmentation`` is applied on the way."""
        raise NotImplementedError

    def forward(self, x: Any, augmentation: Any = None) -> Tensor:
        """Return the model's outputs for the batch ``x``: its features times the readout, plus any intercept."""
        outputs = self.features(x, augmentation) @ self.readout
        return outputs if self.readout_bias is None else outputs + self.readout_bias

    def set_readout(self, weights: Tensor) -> None:
        """Replace the readout by a copy of ``weights``, which may have another shape, and remove the intercept.

        The ``Parameter`` object stays the same, so an optimiser that holds it keeps working.
        """
        self.readout.data = weights.detach().to(self.readout, copy=True).contiguous()
        self.readout.grad = None
        self.readout_bias = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load a state dict, first adding or removing the intercept so that this model matches the stored one."""
        if prefix + "readout" in state_dict:
            stored_bias = state_dict.get(prefix + "readout_bias")
            self.readout_bias = None if stored_bias is None else torch.zeros_like(stored_bias).to(self.readout)
        super()._load_from_state_dict(state_dict, prefix, *args)
