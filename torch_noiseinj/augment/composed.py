"""Augmentations made of a user's functions, and of other augmentations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_noiseinj.augment.base import SEVERAL, STAGES, Augmentation, Law, Step, drawn_by, has_law, seeded_by
from torch_noiseinj.checks import check_choice, check_probability
from torch_noiseinj.devices import CPU
from torch_noiseinj.modules import device_of, dtype_of, name_of
from torch_noiseinj.user_code import inputs_were_bytes, on_a_working_device, on_bytes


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
        perturb = functools.partial(self.with_own_draws, self.function)
        with seeded_by(generator, values):
            if not isinstance(values, Tensor):
                return perturb(values)
            dtype, batch = dtype_of(self.function), values.to(device_of(self.function))
            if self.stage == "input" and inputs_were_bytes():
                return on_bytes(perturb, batch, dtype).to(values) / 255
            return on_a_working_device(perturb, batch.to(dtype) if batch.is_floating_point() else batch).to(values)


class OnFeatures(OnInputs):
    """A module or function that perturbs a batch of features, as (n, num_features)."""

    stage = "features"


def check_augmentation(augmentation: Any) -> Augmentation | None:
    """Return it as an ``Augmentation``, or ``None`` if its law says that it changes nothing."""
    if augmentation is None:
        return None
    if not isinstance(augmentation, Augmentation):
        return OnInputs(augmentation)
    if not isinstance(augmentation, _Made):
        check_choice(f"{type(augmentation).__name__}.stage", augmentation.stage, STAGES)
    is_zero = not augmentation.per_column and augmentation.level == 0
    is_idle = is_zero and has_law(augmentation) and augmentation.law(0.0)._replace(drops_to_rest=False) == Law()
    return None if is_idle else augmentation


class Chain(_Made):
    """The augmentations one after another. Those of the inputs come before those of the features."""

    def __init__(self, *augmentations: Any) -> None:
        super().__init__()
        parts = [each if isinstance(each, Augmentation) else OnInputs(each) for each in augmentations]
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
