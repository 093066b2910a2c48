"""A linear readout of any frozen network."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_noiseinj._util.modules import device_of, name_of
from torch_noiseinj._util.tensors import is_sparse
from torch_noiseinj._util.user_code import Caller, inputs_given_as_bytes
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.augment.base import LAYER, check_keeps_zeros, staged
from torch_noiseinj.features import Identity
from torch_noiseinj.features.copies import DeviceCopies
from torch_noiseinj.features.encoders import load_encoder
from torch_noiseinj.features.network import BATCH_SIZE, Network
from torch_noiseinj.features.readout import LinearReadout
from torch_noiseinj.samples.batches import Form, as_rows
from torch_noiseinj.samples.sparse import as_sparse, with_values


class FrozenFeatures(LinearReadout):
    """A linear readout of a frozen network: x ↦ network(x)·readout, plus an intercept if the fit had one.

    The network runs in eval mode, without gradients, in its own dtype, on the readout's device. It is not a submodule,
    so ``train``, ``to``, ``parameters`` and ``state_dict`` leave it alone. The first fit gives the readout its shape.

    Args:
        network: A module or function from a batch to features of shape (n, k). ``None`` flattens the inputs,
            and keeps sparse ones sparse.
        batch_size: The most samples that the network gets at once.
        device: Where the readout lies, and so where the fits run. The default is the network's device.
    """

    network: Callable[[Any], Any] | None
    network_device: torch.device | None = None  # where the network runs, if not on the readout's device

    def __init__(
        self,
        network: Callable[[Any], Any] | None = None,
        *,
        batch_size: int = BATCH_SIZE,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        vars(self)["network"] = network  # a plain assignment would register it as a submodule
        self.batch_size = batch_size
        self.runner()  # raises if the network or the batch size is invalid
        self.readout = nn.Parameter(torch.zeros(0, dtype=torch.float64, device=device or device_of(network)))

    @classmethod
    def pretrained(cls, name: str | Path, *, image_size: int | None = None, **settings: Any) -> Self:
        """Make a model on a pretrained image or text encoder, given by its Hugging Face name or its folder.

        The model takes images, or lists of strings. The other ``settings`` go to the constructor.
        """
        return cls(load_encoder(name, image_size), **settings)

    def runner(self) -> Network | None:
        """Return the wrapper that runs the frozen network in batches, or ``None`` if the model has no network."""
        if self.network is None:
            return None
        # The network's copies on other devices, and how it must be called, are kept from call to call.
        copies = vars(self).setdefault("_copies", DeviceCopies())
        caller = vars(self).setdefault("_caller", Caller(f"the network {name_of(self.network)}"))
        return Network(self.network, self.batch_size, self.network_device, copies, caller)

    def rows_of(self, x: Any) -> tuple[Tensor, Form]:
        """Validate the samples ``x``, and return them as one flat row each, on the readout's device.

        The ``Form`` that is returned with them holds the samples' shape and dtype, to turn the rows back into a batch.
        """
        network = self.runner()
        if network is None and is_sparse(x):
            return as_sparse("x", x).to(self.readout.device), Form((x.shape[1],), torch.float64)
        rows, form = as_rows("x", x) if network is None else network.rows_of("x", x)
        if network is None and form.is_text:
            raise ValueError(
                "x holds text, but this FrozenFeatures has no network, and so x must hold real numbers. For text, give "
                "it a network that reads text, for example with FrozenFeatures.pretrained"
            )
        return rows.to(self.readout.device), form

    def features(self, x: Any, augmentation: Any = None) -> Tensor:
        """Return the frozen network's features for the batch ``x``, or without a network the flattened inputs.

        In training mode, ``augmentation`` perturbs the inputs, a layer or the features, according to its stage. A
        network's pre-activations are out of reach, so an augmentation of those acts on its features too.
        """
        rows, form = self.rows_of(x)
        network = self.runner()
        augmentation = check_augmentation(augmentation) if self.training else None
        if rows.is_sparse:
            check_keeps_zeros(augmentation, has_limit=False)
            values = rows.values().to(self.readout.dtype)
            return with_values(rows, values if augmentation is None else augmentation(values))
        augment = staged(augmentation, len(rows), rows.device)
        with inputs_given_as_bytes(form.is_bytes):
            rows = form.rows(augment("input", form.batch(rows)), like=rows)  # perturbed in the samples' own shape
        if network is None:
            features = Identity(rows.shape[1]).with_perturbed_layers(rows, augment(LAYER, ()))
        else:
            features = network.computed(rows, form, augment(LAYER, ()))
        features = augment("preactivation", features.to(self.readout.dtype))
        return augment("features", features)

    def forward(self, x: Any, augmentation: Any = None) -> Tensor:
        if not len(self.readout):
            raise ValueError("this FrozenFeatures has no readout yet; fit it, or call set_readout")
        return super().forward(x, augmentation)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load a state dict, after giving the readout the shape of the stored one."""
        if prefix + "readout" in state_dict:
            self.set_readout(state_dict[prefix + "readout"])
        super()._load_from_state_dict(state_dict, prefix, *args)
