"""Finding a network's layers by name, and perturbing their outputs for the length of one call."""

import contextlib
import difflib
import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_noiseinj._util.modules import module_of
from torch_noiseinj._util.user_code import is_out_of_memory
from torch_noiseinj.augment.layers import LayerDraw

_NEAREST_NAMES = 8


def layers_by_name(function: Any) -> dict[str, nn.Module]:
    """Return the submodules that can be called. Those of a pretrained encoder also have their names in its model."""
    if (network := module_of(function)) is None:
        raise ValueError("a network that is a plain function has no layers to name. Pass an nn.Module, or its method")
    roots: list[Any] = [network]
    if hasattr(network, "reads"):  # it wraps a model of transformers, which may wrap its backbone in turn
        roots += [network.model, getattr(network.model, "base_model", network.model)]
    named = (each for root in reversed(roots) for each in root.named_modules(remove_duplicate=False))
    return {name: layer for name, layer in named if name and not isinstance(layer, nn.ModuleList | nn.ModuleDict)}


def matching_layers(function: Any, pattern: str) -> list[nn.Module]:
    """Return the outermost submodules whose names match the ``pattern``. If none does, list the nearest names."""
    layers = layers_by_name(function)
    matches = {name: layer for name, layer in layers.items() if fnmatch.fnmatchcase(name, pattern)}
    if not matches and any(name.startswith(f"{pattern}.") for name in layers):
        raise ValueError(f"layer={pattern} is a container, which is never called. For its layers, give {pattern}.*")
    if not matches:
        nearest = difflib.get_close_matches(pattern, layers, _NEAREST_NAMES, cutoff=0)
        advice = f"The nearest names are {', '.join(nearest)}" if nearest else "It has no submodules"
        raise ValueError(f"layer={pattern} matches no layer of the network. {advice}")
    inner = {part for layer in matches.values() for child in layer.children() for part in child.modules()}
    return [layer for layer in dict.fromkeys(matches.values()) if layer not in inner]


class _Hook:
    """The forward hook that applies one draw to a batch of so many ``samples``."""

    def __init__(self, draw: LayerDraw, samples: int) -> None:
        self.draw, self.samples, self.calls = draw, samples, 0

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        parts, structure = tree_flatten(output)
        first = next((index for index, part in enumerate(parts) if isinstance(part, Tensor)), None)
        if first is None or not parts[first].is_floating_point():
            raise ValueError(f"layer={self.draw.layer} returns no tensor of floats, so it cannot be perturbed")
        axis = self._axis_of_samples(parts[first].shape)
        try:
            parts[first] = self.draw.perturbed(parts[first].transpose(0, axis), self.calls).transpose(0, axis)
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            where = f"layer={self.draw.layer}, whose outputs have the shape {tuple(parts[first].shape)}"
            raise ValueError(f"the augmentation {self.draw.augmentation.title} failed at {where}: {error}") from error
        self.calls += 1
        return tree_unflatten(parts, structure)

    def _axis_of_samples(self, shape: Sequence[int]) -> int:
        """Return the first axis, or the second for (time, samples, width). The first may have several for a sample."""
        if len(shape) == 3 and shape[0] != self.samples == shape[1]:
            return 1
        if not shape or shape[0] % self.samples:
            raise ValueError(
                f"layer={self.draw.layer} returned the shape {tuple(shape)} for {self.samples} samples, so they cannot "
                "each get their own draw. Name a later layer"
            )
        return 0


@contextlib.contextmanager
def perturbing(function: Any, draws: Sequence[LayerDraw], samples: int) -> Iterator[None]:
    """Perturb the layers that the ``draws`` name, for one call on so many ``samples``. No hook outlives the block."""
    hooks = [_Hook(draw, samples) for draw in draws]
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            for layer in matching_layers(function, hook.draw.layer):
                stack.enter_context(layer.register_forward_hook(hook))
        yield
    if idle := [hook.draw.layer for hook in hooks if not hook.calls]:
        raise ValueError(f"the network never calls layer={idle[0]}, so that would perturb nothing. Name another")
