"""The random-feature model."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_noiseinj.activations import ACTIVATIONS, Function, get_activation
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.checks import as_tensor, check_count
from torch_noiseinj.claims import overridden
from torch_noiseinj.devices import CPU
from torch_noiseinj.features.maps import draw_matrix

# A state dict tells its activation by the values at these points, since a user's function has no reliable name.
# Stored state dicts depend on them.
_PROBES = (-9.7, -2.9, -1.1, -0.3, 0.2, 0.7, 1.9, 9.3)
_VALUES = "activation_values"


def _probed(activation: Function, width: int, like: Tensor) -> Tensor:
    h = like.new_tensor(_PROBES)[:, None].repeat(1, width)  # a function may have a parameter for each feature
    with torch.no_grad():
        return activation(h)[:, 0].clone()


def _same_values(stored: Tensor, own: Tensor) -> bool:
    """Up to the rounding of a state dict that was kept in half precision."""
    return stored.shape == own.shape and torch.allclose(stored.to(own), own, rtol=1e-2, atol=1e-4, equal_nan=True)


class RandomFeatures(nn.Module):
    """The model x ↦ σ(xF)·readout, where F is a frozen buffer and the readout the only parameter.

    Args:
        in_features: Columns of x. Optional if ``matrix`` is given as numbers.
        num_features: Columns of F. Optional likewise.
        activation: A name, or any elementwise function of tensors.
        seed: Fixes F, whatever the device and dtype. ``None`` follows ``torch.manual_seed``.
        matrix: ``"gaussian"``, ``"uniform"``, or your own (in_features, num_features) matrix.
        out_features: ``None`` gives outputs of shape (n,), a number (n, out_features). The fits and
            ``load_state_dict`` reshape the readout as they need.
    """

    F: Tensor
    _version = 2  # of the state dict; version 1 does not tell its activation

    def __init__(
        self,
        in_features: int | None = None,
        num_features: int | None = None,
        activation: str | Function = "relu",
        seed: int | None = None,
        *,
        matrix: Any = "gaussian",
        out_features: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        self.activation = get_activation(activation)
        if isinstance(matrix, str):
            sizes = check_count("in_features", in_features), check_count("num_features", num_features)
            seed = int(torch.randint(2**62, (), device=CPU)) if seed is None else seed
            matrix = draw_matrix(matrix, *sizes, check_count("seed", seed, least=0))
        elif isinstance(matrix, Tensor) and device is None:
            device = matrix.device
        matrix = as_tensor("matrix", matrix, CPU)
        if matrix.ndim != 2 or matrix.numel() == 0:
            raise ValueError(f"matrix must have shape (in_features, num_features), got {tuple(matrix.shape)}")
        if in_features not in (None, matrix.shape[0]) or num_features not in (None, matrix.shape[1]):
            raise ValueError(f"matrix has shape {tuple(matrix.shape)}, not ({in_features}, {num_features})")
        outputs = () if out_features is None else (check_count("out_features", out_features),)
        self.register_buffer("F", matrix.to(device or torch.get_default_device(), dtype, copy=True))
        self.readout = nn.Parameter(self.F.new_zeros(self.num_features, *outputs))

    @property
    def in_features(self) -> int:
        return self.F.shape[0]

    @property
    def num_features(self) -> int:
        return self.F.shape[1]

    def features(self, x: Any, augmentation: Augmentation | None = None) -> Tensor:
        """σ(xF). In training mode, ``augmentation`` perturbs the stage that it belongs to."""
        x = x.to(self.F.dtype) if isinstance(x, Tensor) else as_tensor("x", x, self.F.device).to(self.F.dtype)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have {self.in_features} columns, got shape {tuple(x.shape)}")
        augmentation = check_augmentation(augmentation)

        def at(stage: str, values: Tensor) -> Tensor:
            if self.training and augmentation is not None and augmentation.stage == stage:
                return augmentation(values)
            return values

        return at("features", self.activation(at("preactivation", at("input", x) @ self.F)))

    def forward(self, x: Any, augmentation: Augmentation | None = None) -> Tensor:
        return self.features(x, augmentation) @ self.readout

    def set_readout(self, weights: Tensor) -> None:
        """Replace the readout's values and shape. The parameter itself stays, so optimisers keep it."""
        self.readout.data = weights.detach().to(self.F, copy=True).contiguous()
        self.readout.grad = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _VALUES] = _probed(self.activation, self.num_features, self.F)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if metadata.get("version", 1) > self._version:
            raise ValueError("the state dict is from a newer torch_noiseinj; upgrade to load it")
        if (values := state_dict.pop(prefix + _VALUES, None)) is not None:  # torch hands us a copy of the dict
            self._check_activation(values)
        stored = state_dict.get(prefix + "readout")
        if stored is not None and stored.shape != self.readout.shape:
            matrix = state_dict.get(prefix + "F", self.F)
            own_features = overridden(self, RandomFeatures, ["features"])  # there may be more of them than F has
            if matrix.shape == self.F.shape and (own_features or len(stored) == self.num_features):
                self.set_readout(stored)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def _check_activation(self, values: Tensor) -> None:
        like = values if self.F.is_meta else self.F
        if not like.is_meta and not _same_values(values, _probed(self.activation, self.num_features, like)):
            names = [name for name, each in ACTIVATIONS.items() if _same_values(values, _probed(each, 1, like))]
            raise ValueError(
                f"the state dict is of a model with {f'activation={names[0]}' if names else 'another activation'}, "
                f"but this one has activation={get_activation(self.activation).name}; build it with the same activation"
            )

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.num_features}, activation={get_activation(self.activation).name}"
