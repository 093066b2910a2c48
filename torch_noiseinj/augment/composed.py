"""Augmentations made of a user's functions, and of other augmentations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_choice, check_probability
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import device_of, dtype_of, name_of
from torch_noiseinj._util.user_code import inputs_were_bytes, on_a_working_device, on_bytes
from torch_noiseinj.augment.base import SEVERAL, STAGES, Augmentation, Law, Step, drawn_by, has_law, seeded_by

_TELLING_IMAGES = 4  # fewer may all have been darkened on purpose
_DARK_LEVEL = 4  # of 255; even with noise, pixels of [0, 1] stay below it
_DARKENING = 8  # the least factor by which the brightest pixel must have fallen


class _Made(Augmentation):
    """It has no strength of its own."""

    level_name = "level"

    def __init__(self) -> None:
        super().__init__(1.0)

    def applied(self, values: Any, generator: torch.Generator | None = None) -> Any:
        return self(values) if generator is None else self(values, generator)

    def extra_repr(self) -> str:
        return ""


class OnInputs(_Made):
    """A module or function that perturbs a batch of inputs."""

    stage = "input"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        if isinstance(function, type):
            raise ValueError(f"augmentation is a class; pass an instance, {function.__name__}(...)")
        if not callable(function):
            raise ValueError(
                f"augmentation must be GaussianNoise(std), Dropout(rate), another module or function, or None; got "
                f"{function!r}"
            )
        self.function = function

    @property
    def title(self) -> str:
        return name_of(self.function)

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Any:
        if not self.training:
            return values
        if torch.compiler.is_compiling():  # a graph cannot hold the calls that try the function out
            return self.function(values)
        perturb = functools.partial(self.with_own_draws, self.function)
        with seeded_by(generator, values):
            if not isinstance(values, Tensor):
                return perturb(values)
            dtype, batch = dtype_of(self.function), values.to(device_of(self.function))
            if self.stage == "input" and inputs_were_bytes():
                return self._in_range_of(batch, on_bytes(perturb, batch, dtype)).to(values) / 255
            return on_a_working_device(perturb, batch.to(dtype) if batch.is_floating_point() else batch).to(values)

    def _in_range_of(self, pixels: Tensor, levels: Tensor) -> Tensor:
        """Refuse a function that turns bytes into values of about [0, 1], which as bytes would be black."""
        if len(pixels) >= _TELLING_IMAGES and 0 < levels.max() < _DARK_LEVEL < 255 * pixels.max() / _DARKENING:
            raise ValueError(
                f"{self.title} got bytes up to {255 * pixels.max():.0f}, and returned values up to {levels.max():.3g}. "
                "If it is written for pixels in [0, 1], pass the images as such: x / 255"
            )
        return levels


class OnFeatures(OnInputs):
    """A module or function that perturbs a batch of features, as (n, num_features)."""

    stage = "features"


def as_augmentation(given: Any) -> Augmentation:
    """Any other module or function acts on the inputs. One that ``torch.compile`` has wrapped keeps its own stage."""
    original = getattr(given, "_orig_mod", given)
    return original if isinstance(original, Augmentation) else OnInputs(given)


def check_augmentation(augmentation: Any) -> Augmentation | None:
    """Return it as an ``Augmentation``, or ``None`` if its law says that it changes nothing."""
    if augmentation is None:
        return None
    augmentation = as_augmentation(augmentation)
    if not isinstance(augmentation, _Made):
        check_choice(f"{type(augmentation).__name__}.stage", augmentation.stage, STAGES)
    is_zero = not augmentation.per_column and augmentation.level == 0
    is_idle = is_zero and has_law(augmentation) and augmentation.law(0.0)._replace(drops_to_rest=False) == Law()
    return None if is_idle else augmentation


class Chain(_Made):
    """The augmentations one after another. Those of the inputs come before those of the features."""

    def __init__(self, *augmentations: Any) -> None:
        super().__init__()
        parts = [as_augmentation(each) for each in augmentations]
        stages = [stage for part in parts for stage in part.stages]
        if not stages or stages != sorted(stages, key=STAGES.index):
            raise ValueError(f"Chain needs augmentations in the order {', '.join(STAGES)}; got {stages}")
        self.parts: Any = nn.ModuleList(parts)
        self.stage = stages[0] if len(set(stages)) == 1 else SEVERAL  # type: ignore[misc]

    @property
    def stages(self) -> list[str]:
        return [stage for part in self.parts for stage in part.stages]

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        return [step for part in self.parts for step in part.steps(samples, generator, device)]

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Any:
        device = values.device if isinstance(values, Tensor) else CPU
        for _, step in self.steps(len(values), generator, device) if self.training else ():
            values = step(values)
        return values


class Sometimes(Chain):
    """Apply ``augmentation`` to each copy of each sample with probability ``p``, and leave the others clean."""

    def __init__(self, augmentation: Any, p: float = 0.5) -> None:
        super().__init__(augmentation)
        self.p = check_probability("p", p)

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        chosen = torch.rand(samples, device=CPU if generator is None else device, **drawn_by(generator)) < self.p

        def on_chosen(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def apply(values: Any) -> Any:
                if not isinstance(values, Tensor):
                    return [new if yes else old for yes, new, old in zip(chosen, step(values), values, strict=True)]
                mask = chosen.to(values.device).view(-1, *[1] * (values.ndim - 1))
                return torch.where(mask, step(values.clone()), values)

            return apply

        return [(stage, on_chosen(step)) for stage, step in super().steps(samples, generator, device)]

    def extra_repr(self) -> str:
        return f"p={self.p}"
