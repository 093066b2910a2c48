"""Augmentations of the outputs of a network's hidden layers. ``features/hooks.py`` attaches them to the network."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import in_mode
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj.augment.base import LAYER, Augmentation, Step, drawn_by, same_batch
from torch_noiseinj.augment.composed import OnFeatures, Wrapper
from torch_noiseinj.augment.methods import GaussianNoise, InvertedDropout, register

NEEDS_NETWORK = "acts on a layer of a network, so it needs features=network or features=pretrained, or FrozenFeatures"
_SEED_STEP = 0x9E3779B9  # between the seeds of the outputs that one sample has perturbed, in one pass


class LayerDraw(NamedTuple):
    """What one ``AtLayer`` does to one batch. At the stage ``layer``, a model collects a tuple of these."""

    layer: str
    augmentation: Augmentation
    device: torch.device  # on which the random numbers are drawn
    seeds: list[int | None]  # of each sample, or None for one that stays clean

    def only_for(self, is_chosen: Tensor) -> "LayerDraw":
        """Return the draw that leaves all but the chosen samples clean."""
        seeds = [seed if chosen else None for seed, chosen in zip(self.seeds, is_chosen.tolist(), strict=True)]
        return self._replace(seeds=seeds)

    def of_samples(self, positions: list[int]) -> "LayerDraw":
        return self._replace(seeds=[self.seeds[position] for position in positions])

    def for_whole_batch(self) -> "LayerDraw":
        """Return a quicker draw that treats the batch as one sample, for where results depend on the batch anyway."""
        return self if None in self.seeds else self._replace(seeds=self.seeds[:1])

    def perturbed(self, outputs: Tensor, earlier_outputs: int) -> Tensor:
        """Perturb a layer's ``outputs``, whose first axis has equally many entries for each sample.

        A sample's random numbers depend only on its seed, and on how many ``earlier_outputs`` this pass has perturbed.
        """
        augmentation, values, generator = self.augmentation, outputs.to(self.device), torch.Generator(self.device)
        seeds = [None if seed is None else seed + _SEED_STEP * earlier_outputs for seed in self.seeds]
        if None not in seeds and not overridden(augmentation, Augmentation, ("__call__", "forward")):
            shape = len(values) // len(seeds), *values.shape[1:]
            draws = [augmentation.draw(shape, self.device, generator.manual_seed(seed or 0)) for seed in seeds]
            return augmentation.perturb(values, torch.cat(draws)).to(outputs)
        with in_mode(augmentation, training=True):
            parts = [
                part if seed is None else augmentation.applied(part.clone(), generator.manual_seed(seed))
                for part, seed in zip(values.chunk(len(seeds)), seeds, strict=True)
            ]
        return same_batch(augmentation.title, outputs, torch.cat(parts))


class AtLayer(Wrapper):
    """Apply an augmentation to the outputs of some submodules of the network, with a seeded draw for each sample.

    Args:
        layer: A name from the network's ``named_modules()``, or a pattern with ``*``, such as ``"blocks.*.mlp"``. Of
            two matches within each other, the outer counts. A submodule that returns a tuple has its first tensor
            perturbed.
        augmentation: Any augmentation, module or function. A list of strengths in it is tuned, as usual.
    """

    stage = LAYER

    def __init__(self, layer: str, augmentation: Any) -> None:
        super().__init__()
        self.layer = _checked_name(layer)
        self.inner = augmentation if isinstance(augmentation, Augmentation) else OnFeatures(augmentation)
        if LAYER in self.inner.stages:
            raise ValueError("an AtLayer cannot be within another. For several layers, put them into a Chain")

    @property
    def layers(self) -> list[str]:
        return [self.layer]

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        """Draw a seed for each of the batch's ``samples``, and return the step that adds this draw to the model's."""
        seeds = torch.randint(2**62, (samples,), device=CPU if generator is None else device, **drawn_by(generator))
        return [(LAYER, functools.partial(self._added, LayerDraw(self.layer, self.inner, device, seeds.tolist())))]

    def _added(self, draw: LayerDraw, draws: Any) -> tuple[LayerDraw, ...]:
        return (*draws, draw) if isinstance(draws, tuple) else self(draws)

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Any:
        if self.training:
            raise ValueError(f"{self.title} {NEEDS_NETWORK}. Pass it as their augmentation, instead of calling it")
        return values

    def extra_repr(self) -> str:
        return repr(self.layer)


def _checked_name(layer: Any) -> str:
    if isinstance(layer, bool) or not isinstance(layer, str | int) or layer == "":
        raise ValueError(f'layer must name a submodule of the network, as in "blocks.*.mlp", but is {layer!r}')
    return str(layer)


class RelativeNoise(GaussianNoise):
    """Add Gaussian noise of ``std`` times the root mean square of each sample's values.

    In a batch with three axes, each token has its own root mean square, on which padding then has no effect.
    """

    allows_column_strengths = False

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        together = values if values.ndim == 3 else values.reshape(len(values), -1)
        norms = torch.linalg.vector_norm(together, dim=-1, keepdim=True, dtype=torch.result_type(values, draw))
        noise = (draw.view_as(together) * norms).view_as(values)
        return torch.add(values, noise, alpha=self.strength / together.shape[-1] ** 0.5).to(values.dtype)


class _NamedAtLayer(AtLayer):
    """The base of the methods that runs know by name. Their strength is that of the augmentation within."""

    def __init__(self, layer: str | None, inner: Augmentation) -> None:
        if layer is None:
            raise ValueError(f"{self.method} needs a layer. In an estimator, pass ni.AtLayer(layer, ...) as the method")
        nn.Module.__init__(self)  # that of AtLayer would overwrite the strength
        self.layer, self.inner = _checked_name(layer), inner

    @property
    def level(self) -> float | Array:
        return self.inner.level

    @level.setter
    def level(self, value: Any) -> None:
        self.inner.level = value


@register
class LayerNoise(_NamedAtLayer):
    """Add Gaussian noise to the outputs of a layer, relative to their root mean square."""

    method = "layer_noise"
    level_name = "std"

    def __init__(self, std: Any, layer: str | None = None) -> None:
        super().__init__(layer, RelativeNoise(std))


@register
class LayerDropout(_NamedAtLayer):
    """``nn.Dropout`` on the outputs of a layer."""

    method = "layer_dropout"
    level_name = "rate"
    level_bound = 1.0

    def __init__(self, rate: Any, layer: str | None = None) -> None:
        super().__init__(layer, InvertedDropout(rate))
