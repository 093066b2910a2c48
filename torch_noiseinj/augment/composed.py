"""Augmentations made of a user's functions, and of other augmentations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_choice, check_probability
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import device_of, dtype_of, name_of
from torch_noiseinj._util.user_code import inputs_were_bytes
from torch_noiseinj.augment.base import (
    LAYER,
    SEVERAL,
    STAGES,
    Augmentation,
    Law,
    Step,
    drawn_by,
    has_known_distribution,
    seeded_by,
)

# These recognise a function that gets pixels as bytes, but returns them on the scale [0, 1].
_LEAST_IMAGES = 4  # in the batch; fewer may all have been darkened on purpose
_DARK_BYTE = 4  # its results are all below this; even with noise, pixels of [0, 1] stay below it
_LEAST_DARKENING = 8  # the brightest pixel that it got must be more than so many times _DARK_BYTE

_ORDER = (STAGES[0], LAYER, *STAGES[1:])  # in which the stages follow each other


class Wrapper(Augmentation):
    """The base of augmentations that wrap a function or other augmentations, and so have no strength of their own."""

    level_name = "level"

    def __init__(self) -> None:
        super().__init__(1.0)

    def applied(self, values: Any, generator: torch.Generator | None = None) -> Any:
        """Call the module. Its ``forward`` already gives every sample an independent draw."""
        return self(values) if generator is None else self(values, generator)

    def extra_repr(self) -> str:
        return ""


class OnInputs(Wrapper):
    """An augmentation made of a user's module or function, which perturbs a batch of inputs."""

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
        """In training mode, apply the user's function to a batch, with an independent draw for each sample.

        The function gets the batch in its own dtype and on its own device. Images that the user gave as bytes are held
        as floats in [0, 1], so they are turned back into bytes for it. The result matches ``values`` again.
        """
        if not self.training:
            return values
        if torch.compiler.is_compiling():  # a compiled graph cannot hold the calls that try the function out
            return self.function(values)
        perturb = functools.partial(self.with_own_draws, self.function)
        with seeded_by(generator, values):
            if not isinstance(values, Tensor):
                return perturb(values)
            dtype = dtype_of(self.function)  # like the device, it is None if the function has no weights
            batch = values.to(device_of(self.function))
            if self.stage == "input" and inputs_were_bytes():
                result = self.caller.on_bytes(perturb, batch, dtype)
                self._check_still_bytes(batch, result)
                return result.to(values) / 255
            if batch.is_floating_point():
                batch = batch.to(dtype)
            return self.caller(perturb, batch).to(values)

    def _check_still_bytes(self, pixels: Tensor, result: Tensor) -> None:
        """Raise ``ValueError`` if the user's function seems to have rescaled images from 0-255 to about [0, 1].

        Its ``result`` is read as bytes, so those images would be black. ``pixels`` is its input, divided by 255.
        """
        if len(pixels) < _LEAST_IMAGES:
            return
        brightest_input, brightest_result = 255 * pixels.max(), result.max()
        was_bright = brightest_input / _LEAST_DARKENING > _DARK_BYTE
        if was_bright and 0 < brightest_result < _DARK_BYTE:
            raise ValueError(
                f"the augmentation {self.title} got bytes up to {brightest_input:.0f}, and returned values up to "
                f"{brightest_result:.3g}, which as bytes are nearly black. If it is written for pixels in [0, 1], pass "
                "the images as such: x / 255"
            )


class OnFeatures(OnInputs):
    """An augmentation made of a user's module or function, which perturbs features of the shape (n, num_features)."""

    stage = "features"


def as_augmentation(function: Any) -> Augmentation:
    """Return an ``Augmentation`` as it is, and wrap any other module or function as one that acts on the inputs.

    An ``Augmentation`` that ``torch.compile`` has wrapped is unwrapped, so that it keeps its own stage.
    """
    uncompiled = getattr(function, "_orig_mod", function)
    return uncompiled if isinstance(uncompiled, Augmentation) else OnInputs(function)


def check_augmentation(augmentation: Any) -> Augmentation | None:
    """Validate a user's ``augmentation`` argument, and return it as an ``Augmentation``.

    A plain module or function is wrapped, and a subclass of ``Augmentation`` must declare a valid ``stage``. The result
    is ``None`` if there is no augmentation, or if it has the strength 0 and is known to change nothing then.
    """
    if augmentation is None:
        return None
    augmentation = as_augmentation(augmentation)
    if not isinstance(augmentation, Wrapper):  # a wrapped function or a chain has its stage set by the package
        check_choice(f"{type(augmentation).__name__}.stage", augmentation.stage, STAGES)
    return None if _changes_nothing(augmentation) else augmentation


def _changes_nothing(augmentation: Augmentation) -> bool:
    """Whether the augmentation has the strength 0, at which its ``law`` leaves every feature as it is."""
    if augmentation.stage == LAYER:
        inner = [part for part in augmentation.children() if isinstance(part, Augmentation)]
        return bool(inner) and all(map(_changes_nothing, inner))
    if augmentation.per_column or augmentation.level != 0 or not has_known_distribution(augmentation):
        return False
    # ``Law()`` leaves a feature as it is. What a dropped feature becomes does not matter if none is dropped.
    return augmentation.law(0.0)._replace(drops_to_rest=False) == Law()


class Chain(Wrapper):
    """Apply several augmentations one after another. Those of the inputs must come before those of the features.

    Hidden layers lie between the two, and act in the network's order. At most one part may have a list of strengths.
    """

    def __init__(self, *augmentations: Any) -> None:
        super().__init__()
        parts = [as_augmentation(augmentation) for augmentation in augmentations]
        stages = [stage for part in parts for stage in part.stages]
        if not stages or stages != sorted(stages, key=_ORDER.index):
            raise ValueError(
                "Chain needs at least one augmentation, and they must be in the order of the stages at which they act "
                f"({', '.join(_ORDER)}). The stages of the ones given are {stages}"
            )
        self.parts: Any = nn.ModuleList(parts)
        self.stage = stages[0] if len(set(stages)) == 1 else SEVERAL  # type: ignore[misc]

    @property
    def stages(self) -> list[str]:
        return [stage for part in self.parts for stage in part.stages]

    @property
    def layers(self) -> list[str]:
        return [layer for part in self.parts for layer in part.layers]

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        return [step for part in self.parts for step in part.steps(samples, generator, device)]

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Any:
        if not self.training:
            return values
        device = values.device if isinstance(values, Tensor) else CPU
        for _, step in self.steps(len(values), generator, device):
            values = step(values)
        return values


class Sometimes(Chain):
    """Apply ``augmentation`` to each copy of each sample with probability ``p``, and leave the others clean."""

    def __init__(self, augmentation: Any, p: float = 0.5) -> None:
        super().__init__(augmentation)
        self.p = check_probability("p", p)

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        """Choose at random which of a batch's ``samples`` to perturb, and return steps that change only those.

        The same samples are chosen at every stage, so each gets all of the inner augmentation or none of it.
        """
        is_chosen = torch.rand(samples, device=CPU if generator is None else device, **drawn_by(generator)) < self.p
        inner_steps = super().steps(samples, generator, device)
        return [(stage, functools.partial(_apply_to_chosen, step, is_chosen)) for stage, step in inner_steps]

    def extra_repr(self) -> str:
        return f"p={self.p}"


def _apply_to_chosen(perturb: Callable[[Any], Any], is_chosen: Tensor, batch: Any) -> Any:
    """Perturb a whole batch of tensors or texts, but keep the original samples where ``is_chosen`` is false."""
    if isinstance(batch, tuple):  # the draws for a network's layers
        return (*batch, *(draw.only_for(is_chosen) for draw in perturb(())))
    if not isinstance(batch, Tensor):
        return [new if chosen else old for chosen, new, old in zip(is_chosen, perturb(batch), batch, strict=True)]
    mask = is_chosen.to(batch.device).view(-1, *[1] * (batch.ndim - 1))
    return torch.where(mask, perturb(batch.clone()), batch)
