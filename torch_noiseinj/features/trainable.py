"""A copy of a user's network that can be trained, and the check that some features can train at all."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.modules import dtype_of, in_mode, module_of, seeded
from torch_noiseinj._util.user_code import on_bytes
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.frozen import Frozen
from torch_noiseinj.features.maps import RandomLayer, is_layer
from torch_noiseinj.features.network import Network

_CANNOT_TRAIN = "train_features=true cannot train"


class TrainableNetwork:
    """A deep copy of the network of some ``Frozen`` features, on ``device``. The user's own is never touched.

    The parameters that require gradients train. If none does, the user has frozen the network as a whole, and then
    all of them train.
    """

    def __init__(self, features: Frozen, device: torch.device) -> None:
        self.features, original = features, features.runner
        module = module_of(original.function)
        if module is None or not any(weights.is_floating_point() for weights in module.parameters()):
            reason = "is a plain function" if module is None else "has no parameters"
            raise ValueError(f"{_CANNOT_TRAIN} {original.name}, which {reason}. Give an nn.Module that has weights")
        self.function = copy.deepcopy(original.function)
        self.module = required("a module", module_of(self.function)).to(device)
        self.module.zero_grad()
        floats = [weights for weights in self.module.parameters() if weights.is_floating_point()]
        trainable = [weights for weights in floats if weights.requires_grad] or floats
        self.parameters: list[Tensor] = [weights.requires_grad_() for weights in trainable]

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the features of flat ``rows`` in training mode, in which dropout acts and batch statistics move."""
        form = self.features.form
        batch = form.batch(rows)
        with in_mode(self.module, training=True):
            return on_bytes(self.function, batch, dtype_of(self.function)) if form.is_bytes else self.function(batch)

    def frozen(self) -> Frozen:
        """Return the copy as frozen features again. They share its weights, and so hold only until its next step."""
        original = self.features.runner
        self.module.eval().zero_grad()
        network = Network(self.function, original.batch_size, original.device)
        return replace(self.features, network=network, is_trained=True)


def why_no_gradient(compute: Callable[[], Any], inputs: list[Tensor]) -> str | None:
    """Return why the result of ``compute`` has no gradient with respect to any of the ``inputs``, or else ``None``."""
    try:
        with torch.enable_grad(), seeded(inputs[0].device, 0):
            result = compute()
            if not getattr(result, "requires_grad", False):
                return "its result is detached from the gradients, as it is under torch.no_grad"
            gradients = torch.autograd.grad(result, inputs, torch.randn_like(result), allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return f"it fails when gradients are needed ({error})"
    has_gradient = any(gradient is not None and gradient.any() for gradient in gradients)
    return None if has_gradient else "its gradient is 0 everywhere"


def check_can_train(features: FeatureMap, rows: Tensor) -> None:
    """Raise a ``ValueError`` that names the cause unless gradients reach the features' weights on these ``rows``."""
    if isinstance(features, Frozen):
        network = TrainableNetwork(features, rows.device)
        if reason := why_no_gradient(lambda: network(rows), network.parameters):
            on_one = " on batches of one sample (trainer.batch_size)" if len(rows) == 1 else ""
            raise ValueError(f"{_CANNOT_TRAIN} {features.runner.name}{on_one}, because {reason}")
    elif isinstance(features, RandomLayer) and is_layer(features):
        values = torch.linspace(-4, 4, 80, device=rows.device).view(1, 8, 10).requires_grad_()
        if reason := why_no_gradient(lambda: features.activation(values), [values]):
            raise ValueError(
                f"{_CANNOT_TRAIN} through activation={features.activation.name}, because {reason}. Use one with a "
                "slope, such as relu or tanh"
            )
    else:
        raise ValueError(
            f"{_CANNOT_TRAIN} {features.description}, which has no layer of weights. Use features=random, or a network"
        )
