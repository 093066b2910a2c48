"""The random-feature model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_count, check_number
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import Activation, Function, get_activation, unwrapped
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.augment.base import staged
from torch_noiseinj.augment.layers import NEEDS_NETWORK
from torch_noiseinj.features.fingerprint import check_fingerprint, fingerprint
from torch_noiseinj.features.maps import draw_bias, draw_matrix
from torch_noiseinj.features.readout import LinearReadout


class RandomFeatures(LinearReadout):
    """A linear readout of one frozen random layer: x ↦ σ(xF + b)·readout, where σ is the activation.

    The random matrix F and the bias b are buffers, so the readout is the only parameter.

    Args:
        in_features: The number of entries in a sample, which may have any shape. Optional if you give your own matrix.
        num_features: The number of features, which is that of F's columns. Optional if you give your own matrix.
        activation: A name, or any elementwise function of tensors.
        seed: Fixes F and b, whatever the device and dtype. With ``None`` they follow ``torch.manual_seed``.
        matrix: How F is drawn, ``"gaussian"`` or ``"uniform"``, or your own F as (in_features, num_features).
        out_features: With ``None`` the outputs have the shape (n,), and with a number (n, out_features). The fits and
            ``load_state_dict`` reshape the readout as they need.
        bias_std: The standard deviation of the Gaussian entries of b, which is the buffer ``feature_bias``. At 0 there
            is no bias, as in the paper. On real data use 0.5, since without a bias, relu features can only fit
            functions with f(2x) = 2f(x).
    """

    F: Tensor
    feature_bias: Tensor | None
    _version = 2  # of the state dict; version 1 does not record the activation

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
            seed = int(torch.randint(2**62, (), device=CPU))  # something is to be drawn, so follow torch's own seed
        if isinstance(matrix, str):
            sizes = check_count("in_features", in_features), check_count("num_features", num_features)
            matrix = draw_matrix(matrix, *sizes, check_count("seed", seed, least=0))
        elif isinstance(matrix, Tensor) and device is None:
            device = matrix.device
        matrix = _check_matrix(matrix, in_features, num_features)
        output_shape = () if out_features is None else (check_count("out_features", out_features),)
        self.register_buffer("F", matrix.to(device or torch.get_default_device(), dtype, copy=True))
        bias = draw_bias(bias_std, self.num_features, check_count("seed", seed, least=0)) if bias_std else None
        self.register_buffer("feature_bias", None if bias is None else bias.to(self.F))
        self.readout = nn.Parameter(self.F.new_zeros(self.num_features, *output_shape))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled model. One from a release that had no ``feature_bias`` gets none."""
        super().__setstate__(state)
        self._buffers.setdefault("feature_bias", None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make ``to``, ``cuda`` and the like also move an activation that is a module.

        PyTorch would skip it, because it is not registered as a submodule. That keeps its parameters frozen.
        """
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
        """Return the random features of the batch ``x``: activation(x @ F + feature_bias).

        Samples with several axes, such as images, are flattened. In training mode, ``augmentation`` perturbs the
        inputs, the pre-activations or the features, according to its stage.
        """
        x = x.to(self.F.dtype) if isinstance(x, Tensor) else as_tensor("x", x, CPU).to(self.F.dtype).to(self.F.device)
        is_flat = x.shape[-1:] == (self.in_features,)
        if not is_flat and not (x.ndim > 2 and x.shape[1:].numel() == self.in_features):
            raise ValueError(
                f"x must have {self.in_features} columns, or samples with that many entries, to match the model's "
                f"in_features; got the shape {tuple(x.shape)}"
            )
        augmentation = check_augmentation(augmentation)
        if augmentation is not None and augmentation.layers:
            raise ValueError(f"{augmentation.title} {NEEDS_NETWORK}, not RandomFeatures")
        augment = staged(augmentation if self.training else None, x.shape[0])
        x = augment("input", x)
        preactivations = (x if is_flat else x.flatten(1)) @ self.F
        if self.feature_bias is not None:
            preactivations = preactivations + self.feature_bias
        preactivations = augment("preactivation", preactivations)
        return augment("features", self.activation(preactivations))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save the tensors, and put a fingerprint of the activation into the metadata, for loading to check."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["activation"] = fingerprint(get_activation(self.activation), self.F)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Load a state dict, after giving this model the stored model's bias, if any, and the shape of its readout.

        Raises ``ValueError`` if the state comes from a newer release, or from a model with another activation.
        """
        if metadata.get("version", 1) > self._version:
            raise ValueError("the state dict is from a newer torch_noiseinj; upgrade the package to load it")
        if "activation" in metadata:
            check_fingerprint(metadata["activation"], get_activation(self.activation), self.F)
        if prefix + "F" in state_dict and state_dict[prefix + "F"].shape == self.F.shape:
            # The bias belongs with F, so this model gets one only if the stored model has one, whatever its bias_std.
            self.feature_bias = self.F.new_zeros(self.num_features) if prefix + "feature_bias" in state_dict else None
        stored_readout = state_dict.get(prefix + "readout")
        if stored_readout is not None and stored_readout.shape != self.readout.shape:
            stored_matrix = state_dict.get(prefix + "F", self.F)
            # A subclass that overrides ``features`` may have another number of them than F has columns.
            has_any_width = overridden(self, RandomFeatures, ["features"])
            if stored_matrix.shape == self.F.shape and (has_any_width or len(stored_readout) == self.num_features):
                self.set_readout(stored_readout)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.num_features}, activation={get_activation(self.activation).name}"


def _check_matrix(matrix: Any, in_features: int | None, num_features: int | None) -> Tensor:
    """Return ``matrix`` as a tensor on the CPU, after checking that it has two axes, and these sizes where given."""
    matrix = as_tensor("matrix", matrix, CPU)
    if matrix.ndim != 2 or matrix.numel() == 0:
        raise ValueError(f"matrix must have shape (in_features, num_features), got {tuple(matrix.shape)}")
    if in_features not in (None, matrix.shape[0]) or num_features not in (None, matrix.shape[1]):
        raise ValueError(
            f"matrix has shape {tuple(matrix.shape)}, which does not match in_features={in_features} and "
            f"num_features={num_features}. Leave those two out to take them from the matrix"
        )
    return matrix
