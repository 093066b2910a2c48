"""What an augmentation gives: a perturbation at one stage of the model, and optionally its law."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import Array, check_range, single
from torch_noiseinj._util.claims import overridden, owner
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded
from torch_noiseinj._util.user_code import on_a_working_device
from torch_noiseinj.augment.own_draws import Calls, find_calls, transformed

STAGES = ("input", "preactivation", "features")
SEVERAL = "several"  # the stage of a chain that acts at more than one
Step = tuple[str, Callable[[Any], Any]]  # a stage, and what happens there
_BEHAVIOUR = ("__call__", "forward", "perturb", "draw", "stage", "rescales", "strength")


class Law(NamedTuple):
    """How one feature of one copy is distributed, given its clean pre-activation h.

    At the input stage it is σ(h + ``std``·v), as under Gaussian noise of that ``std`` on the inputs. At a later
    stage it is ``gain``·σ(h), except that with probability ``drop`` it is dropped: to σ(0) if ``drops_to_rest``,
    else to 0. At the features stage, Gaussian noise of the std ``added`` may follow.
    """

    std: float = 0.0
    drop: float = 0.0
    gain: float = 1.0
    drops_to_rest: bool = False
    added: float = 0.0


class Augmentation(nn.Module):
    """Base class. ``level`` is the strength; the theory accepts an array of them, and noise one for each column.

    A subclass defines ``draw`` and ``perturb``, or else ``forward``. The exact limit and the theory need a ``law``
    too. With ``draw`` and ``perturb``, a law also promises that each entry is perturbed on its own.
    """

    method: ClassVar[str]
    stage: ClassVar[str]  # one of STAGES
    level_name: ClassVar[str]
    level_bound: ClassVar[float] = math.inf
    candidates: ClassVar[tuple[float, ...]] = ()  # the default of tuning.<level_name>, which must be a new key
    law_is_exact: ClassVar[bool] = True  # False: the law holds only as input_dim grows
    rescales: ClassVar[bool] = False
    needs_images: ClassVar[bool] = False
    takes_columns: ClassVar[bool] = False  # whether a fit can have a level for each column
    is_listed = False  # whether the level was given as a list, from which ``compare`` and the estimators choose
    batching: Calls | None = None  # how a user's code is called, once a batch has shown that

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.level = level

    @property
    def level(self) -> float | Array:
        return self._level

    @level.setter
    def level(self, value: Any) -> None:
        array = check_range(self.level_name, value, below=self.level_bound)
        self._level = array if array.ndim else float(array)
        self.is_listed = isinstance(value, list | tuple)

    @property
    def title(self) -> str:
        """How a message names it."""
        return type(self).__name__

    @property
    def per_column(self) -> bool:
        return getattr(self.level, "ndim", 0) > 0

    def column_levels(self, values: Tensor) -> Tensor:
        """The levels, in a shape that fits a batch of ``values``."""
        if not self.takes_columns:
            single(self.level_name, self.level)
        levels, shape = values.new_tensor(self.level), values.shape[1:]
        if levels.ndim == 1 and len(levels) == shape.numel():
            return levels.view(shape)
        if levels.ndim == 1 or levels.shape[-1] not in (1, shape[-1]) or shape.numel() % levels.numel():
            raise ValueError(
                f"{self.level_name} must be a single number here, or one for each column; it has the shape "
                f"{tuple(levels.shape)}, and a sample {tuple(shape)}. For each channel, shape it as (channels, 1, 1); "
                "to tune over its values, pass a list"
            )
        return levels

    @property
    def stages(self) -> list[str]:
        return [self.stage]

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        """What it does to one batch of so many ``samples``. A ``generator`` must be on ``device``."""
        return [(self.stage, functools.partial(self.applied, generator=generator))]

    def applied(self, values: Any, generator: torch.Generator | None = None) -> Any:
        """Call the module so that every sample gets its own draw, which a user's subclass may not see to."""
        if type(self).__module__.startswith("torch_noiseinj.") or not self.training:
            return self(values) if generator is None else self(values, generator)
        with seeded_by(generator, values):
            if not isinstance(values, Tensor):
                return self.with_own_draws(self, values)
            return on_a_working_device(functools.partial(self.with_own_draws, self), values).to(values.device)

    def with_own_draws(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Apply a user's ``function``, which is always the same one, with a draw for each sample."""

        def checked(given: Any) -> Any:
            return same_batch(self.title, given, function(given))

        if len(batch) < 2:
            return checked(batch)
        if self.batching is None:
            with seeded(getattr(batch, "device", CPU), 0):  # so that a faulty function fails on the user's own batch
                checked(batch.clone() if isinstance(batch, Tensor) else list(batch))
            self.batching = find_calls(checked, batch)
        return transformed(checked, batch, self.batching)

    @property
    def strength(self) -> float:
        """The level, where it has to be one number."""
        level = getattr(self, self.level_name, self.level)  # a subclass may redefine std
        return level if isinstance(level, float) else single(self.level_name, level)

    @classmethod
    def law(cls, level: float) -> Law:
        raise NotImplementedError

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """The randomness for a tensor of ``shape``. It does not depend on that tensor's dtype."""
        raise NotImplementedError

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return values
        if not isinstance(values, Tensor):
            raise ValueError(f"{self.title} needs numbers, but got a {type(values).__name__}")
        if not values.is_floating_point():
            values = values.to(torch.get_default_dtype())
        return self.perturb(values, self.draw(values.shape, values.device, generator))

    def extra_repr(self) -> str:
        return f"{self.level_name}={self.level}"


def drawn_by(generator: torch.Generator | None) -> dict[str, Any]:
    """The argument for ``torch.rand`` and its kin. ``torch.compile`` fails on ``generator=None`` if sizes vary."""
    return {} if generator is None else {"generator": generator}


def seeded_by(generator: torch.Generator | None, values: Any) -> contextlib.AbstractContextManager[None]:
    """Let a ``generator`` control code that draws from the global ones. It must be on the device of ``values``."""
    if generator is None:
        return contextlib.nullcontext()
    device = getattr(values, "device", CPU)
    return seeded(device, int(torch.randint(2**62, (), device=device, generator=generator)))


def is_called_for_each_sample(augmentation: Augmentation | None) -> bool:
    parts = () if augmentation is None else augmentation.modules()
    return any(getattr(part, "batching", None) in (Calls.EACH_ALONE, Calls.EACH_IN_GROUP) for part in parts)


def staged(augmentation: Augmentation | None, samples: int) -> Callable[[str, Any], Any]:
    """For one batch, a function from a stage and its values to those values augmented."""
    steps = [] if augmentation is None else augmentation.steps(samples)

    def at(stage: str, values: Any) -> Any:
        for own, step in steps:
            if own == stage:
                values = step(values)
        return values

    return at


def same_batch(name: str, given: Any, result: Any) -> Any:
    """What an augmentation made of a batch, if that is a batch like it."""
    if isinstance(given, list):
        if not (isinstance(result, list) and len(result) == len(given) and all(isinstance(s, str) for s in result)):
            raise ValueError(f"{name} must turn a list of {len(given)} texts into another")
        return result
    result = torch.tensor(result.copy()) if isinstance(result, np.ndarray) else result
    if not isinstance(result, Tensor) or result.shape != given.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must keep the shape of a batch, but it turned {tuple(given.shape)} into {found}")
    if not result.isfinite().all():
        raise ValueError(f"{name} returned NaN or infinity")
    if given.dtype == torch.uint8:  # pixels, which may have been given fractions
        return result.to(given.device, torch.float32)
    if result.is_floating_point() and not given.is_floating_point():
        raise ValueError(f"{name} made fractions of whole numbers. If they are not IDs, pass them as floats")
    return result.to(given)


def why_no_law(augmentation: Augmentation | type[Augmentation]) -> str | None:
    name = augmentation.__name__ if isinstance(augmentation, type) else augmentation.title
    source: type[Augmentation] = owner(augmentation, "law")
    if source is Augmentation:
        return f"{name} defines no law"
    if changed := overridden(augmentation, source, (*_BEHAVIOUR, source.level_name)):
        return f"{name} overrides {' and '.join(changed)}, so the law of {source.__name__} does not describe it"
    return None


def has_law(augmentation: Augmentation | type[Augmentation] | None) -> bool:
    return augmentation is None or why_no_law(augmentation) is None


def check_has_law(augmentation: Augmentation | type[Augmentation] | None, needed_by: str) -> None:
    if augmentation is not None and (reason := why_no_law(augmentation)):
        raise ValueError(
            f"{needed_by} needs the law of the augmentation, but {reason}. Train on a finite number of copies instead"
        )


def law_at(augmentation: Augmentation, level: float) -> Law:
    law = augmentation.law(level)
    if augmentation.stage == "input":
        fits = law.drop == law.added == 0 and law.gain == 1
    else:
        fits = law.std == 0 and (law.drop > 0 or law.gain == 1)
    if not fits:
        raise ValueError(
            f"the law of {type(augmentation).__name__} must have std alone at the input stage, and drop at a later "
            f"one; got {law} at stage {augmentation.stage!r}"
        )
    return law


def law_of(augmentation: Augmentation | None, needed_by: str) -> Law:
    check_has_law(augmentation, needed_by)
    return Law() if augmentation is None else law_at(augmentation, augmentation.strength)


def acts_entrywise(augmentation: Augmentation) -> bool:
    """Whether ``draw`` and ``perturb`` may be called on any part of a batch, in place of the module itself."""
    if augmentation.per_column or not has_law(augmentation):
        return False
    return not overridden(augmentation, Augmentation, ("__call__", "forward"))


def drops(augmentation: Augmentation) -> bool:
    """Whether, by its law, it multiplies entries by a mask, rather than adding noise to them."""
    return not augmentation.law_is_exact or augmentation.law(0.5).drop > 0


def check_keeps_zeros(augmentation: Augmentation | None, has_limit: bool = True) -> None:
    """``has_limit`` says that the caller could take infinitely many copies by their law."""
    if augmentation is not None and not (acts_entrywise(augmentation) and drops(augmentation)):
        name = getattr(augmentation, "method", augmentation.title)
        limit = ", or copies=inf" if has_limit and has_law(augmentation) else ""
        raise ValueError(f"{name} may fill in the zeros of sparse inputs. Use input_dropout{limit}")
