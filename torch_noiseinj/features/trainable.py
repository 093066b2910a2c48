"""A copy of a user's network that can be trained, and the check that some features can train at all."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.modules import dtype_of, in_mode, module_of, seeded
from torch_noiseinj._util.user_code import Caller
from torch_noiseinj.augment.layers import LayerDraw
from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.frozen import Frozen
from torch_noiseinj.features.hooks import perturbing
from torch_noiseinj.features.maps import RandomLayer, is_layer
from torch_noiseinj.features.network import Network, is_close

_CANNOT_TRAIN = "train_features=true cannot train"
_DETACHED = "its result is detached from the gradients, as it is under torch.no_grad"
_NOT_INDEPENDENT = (
    "a copy of it still refers to the original, as it does through a hook or a wrapped forward that is a closure. "
    "Make that code a method of a module"
)


class _Untouchable(TorchFunctionMode):
    """Stops every operation on the weights and the buffers of a ``module``, before it happens."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._tensors = set(map(id, itertools.chain(module.parameters(), module.buffers())))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._tensors.isdisjoint(map(id, tree_leaves((args, kwargs)))):
            raise _UsesOriginalError
        return func(*args, **kwargs or {})


class _UsesOriginalError(Exception):
    """The copy of a network has used a tensor of the original."""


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
        self.function, self.caller = copy.deepcopy(original.function), Caller(original.name)
        self.module = required("a module", module_of(self.function)).to(device)
        self.module.zero_grad()
        floats = [weights for weights in self.module.parameters() if weights.is_floating_point()]
        trainable = [weights for weights in floats if weights.requires_grad] or floats
        self.parameters: list[Tensor] = [weights.requires_grad_() for weights in trainable]

    def __call__(self, rows: Tensor, draws: Sequence[LayerDraw] = ()) -> Tensor:
        """Return the features of flat ``rows`` in training mode, in which dropout acts and batch statistics move."""
        form = self.features.form

        def run(batch: Any) -> Any:
            with in_mode(self.module, training=True), perturbing(self.function, draws, len(rows)):
                return self.function(batch)

        batch = form.batch(rows)
        return self.caller.on_bytes(run, batch, dtype_of(self.function)) if form.is_bytes else run(batch)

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
            if not isinstance(result, Tensor):
                return f"in training mode it returns a {type(result).__name__}. Wrap it so that it returns the features"
            if not result.requires_grad:
                return _DETACHED
            gradients = torch.autograd.grad(result, inputs, torch.randn_like(result), allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        return f"it fails when gradients are needed ({error})"
    has_gradient = any(gradient is not None and gradient.any() for gradient in gradients)
    return None if has_gradient else "its gradient is 0 everywhere"


def why_layer_stops_gradients(features: FeatureMap, rows: Tensor, draw: LayerDraw) -> str | None:
    """Return why no gradient gets through the augmentation that a ``draw`` applies to a layer, or else ``None``."""
    assert isinstance(features, Frozen)
    network, reasons = TrainableNetwork(features, rows.device), []

    def try_on(augmentation: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        if arguments[0].requires_grad and not result.requires_grad:
            reasons.append(_DETACHED)

    with draw.augmentation.register_forward_hook(try_on):
        reason = why_no_gradient(lambda: network(rows, [draw]), network.parameters)
    return reasons[0] if reasons else reason


def _why_copy_cannot_train(features: Frozen, rows: Tensor) -> str | None:
    """Return why a copy of the network cannot train on these ``rows``, or else ``None``. The original stays as it is.

    A deep copy does not copy closures. One that uses the original's tensors is stopped before it can change them. One
    that writes to the original leaves the copy with stale results, from the last samples that the original saw.
    """
    original, form = features.runner, features.form
    expected = original.computed(rows, form)
    original.computed(rows[:1], form)
    network = TrainableNetwork(features, rows.device)
    try:
        with _Untouchable(required("a module", module_of(original.function))):
            if not _gives(network.frozen(), rows, expected):
                return _NOT_INDEPENDENT
            return why_no_gradient(lambda: network(rows), network.parameters)
    except _UsesOriginalError:
        return _NOT_INDEPENDENT


def _gives(features: Frozen, rows: Tensor, expected: Tensor) -> bool:
    """Whether the network computes the ``expected`` features, rather than others, or an error."""
    try:
        return is_close(features.runner.computed(rows, features.form), expected, expected.dtype)
    except ValueError:
        return False


def check_can_train(features: FeatureMap, rows: Tensor) -> None:
    """Raise a ``ValueError`` that names the cause unless gradients reach the features' weights on these ``rows``."""
    if isinstance(features, Frozen):
        if reason := _why_copy_cannot_train(features, rows):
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
            f"{_CANNOT_TRAIN} {features.description}, which is not one layer of weights. Use features=random with "
            "depth=1, or a network"
        )
