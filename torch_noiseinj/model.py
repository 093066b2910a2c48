"""The random-feature model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_count, check_number
from torch_noiseinj._util.claims import overridden
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import Activation, Function, get_activation, unwrapped
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.augment.base import staged
from torch_noiseinj.features.fingerprint import check_fingerprint, fingerprint
from torch_noiseinj.features.maps import draw_bias, draw_matrix
from torch_noiseinj.features.readout import LinearReadout


class RandomFeatures(LinearReadout):
    """The model x ↦ σ(xF + b)·readout, where F and b are frozen buffers and the readout is the only parameter.

    Args:
        in_features: Entries of a sample, which may have any shape. Optional if ``matrix`` is given as numbers.
        num_features: Columns of F. Optional likewise.
        activation: A name, or any elementwise function of tensors.
        seed: Fixes F and b, whatever the device and dtype. ``None`` follows ``torch.manual_seed``.
        matrix: ``"gaussian"``, ``"uniform"``, or your own (in_features, num_features) matrix.
        out_features: ``None`` gives outputs of shape (n,), a number (n, out_features). The fits and
            ``load_state_dict`` reshape the readout as they need.
        bias_std: Of the Gaussian entries of b, the buffer ``feature_bias``. At 0 there is none, as in the paper; on
            real data use 0.5, since without it relu features can only fit functions with f(2x) = 2f(x).
    """

    F: Tensor
    feature_bias: Tensor | None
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
        bias_std: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        self.activation = get_activation(activation)
        bias_std = check_number("bias_std", bias_std)
        if seed is None and (bias_std or isinstance(matrix, str)):
            seed = int(torch.randint(2**62, (), device=CPU))
        if isinstance(matrix, str):
            sizes = check_count("in_features", in_features), check_count("num_features", num_features)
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
        bias = draw_bias(bias_std, self.num_features, check_count("seed", seed, least=0)) if bias_std else None
        self.register_buffer("feature_bias", None if bias is None else bias.to(self.F))
        self.readout = nn.Parameter(self.F.new_zeros(self.num_features, *outputs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("feature_bias", None)  # which a pickle in format 1 lacks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """An activation with parameters moves with the model. It is frozen like F, and so it is no submodule."""
        function = unwrapped(self.activation) if isinstance(self.activation, Activation) else None
        if isinstance(function, nn.Module):
            function._apply(fn)
        return super()._apply(fn, recurse)

    @property
    def in_features(self) -> int:
        return self.F.shape[0]

    @property
    def num_features(self) -> int:
        return self.F.shape[1]

    def features(self, x: Any, augmentation: Any = None) -> Tensor:
        """σ(xF + b). In training mode, ``augmentation`` perturbs the stage that it belongs to."""
        x = x.to(self.F.dtype) if isinstance(x, Tensor) else as_tensor("x", x, CPU).to(self.F.dtype).to(self.F.device)
        is_shaped = x.ndim > 2 and x.shape[1:].numel() == self.in_features != x.shape[-1]  # such as images
        if x.shape[-1:] != (self.in_features,) and not is_shaped:
            raise ValueError(f"x must have {self.in_features} columns, got shape {tuple(x.shape)}")
        augmentation = check_augmentation(augmentation)
        at = staged(augmentation if self.training else None, x.shape[0])
        x = at("input", x)
        h = (x.flatten(1) if is_shaped else x) @ self.F
        h = h if self.feature_bias is None else h + self.feature_bias
        return at("features", self.activation(at("preactivation", h)))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["activation"] = fingerprint(get_activation(self.activation), self.F)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if metadata.get("version", 1) > self._version:
            raise ValueError("the state dict is from a newer torch_noiseinj; upgrade to load it")
        if "activation" in metadata:
            check_fingerprint(metadata["activation"], get_activation(self.activation), self.F)
        if prefix + "F" in state_dict and state_dict[prefix + "F"].shape == self.F.shape:
            # b goes with F: the stored model has it or not, whatever this one was made with.
            self.feature_bias = self.F.new_zeros(self.num_features) if prefix + "feature_bias" in state_dict else None
        stored = state_dict.get(prefix + "readout")
        if stored is not None and stored.shape != self.readout.shape:
            matrix = state_dict.get(prefix + "F", self.F)
            own_features = overridden(self, RandomFeatures, ["features"])  # there may be more of them than F has
            if matrix.shape == self.F.shape and (own_features or len(stored) == self.num_features):
                self.set_readout(stored)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.num_features}, activation={get_activation(self.activation).name}"
