"""The base class of the augmentations, and the checks of what an augmentation can be used for.

An augmentation perturbs one *stage* of the model: its inputs, the layers of its network, its pre-activations or its
features. It may also declare its *law*, the exact distribution of a perturbed feature. ``copies=inf`` and the theory's
closed form work from that law instead of drawing copies, so only augmentations that declare one can use them.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import Array, check_range, single
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded
from torch_noiseinj._util.overrides import overridden, owner
from torch_noiseinj._util.user_code import Caller
from torch_noiseinj.augment.own_draws import Calls, choose_calls, transform_with_calls

STAGES = ("input", "preactivation", "features")  # that a subclass can choose
LAYER = "layer"  # the stage of ``AtLayer``, which lies between the first two of those
SEVERAL = "several"  # the stage of a chain that acts at more than one
Step = tuple[str, Callable[[Any], Any]]  # a stage, and the function that perturbs the batch there
# The members that decide what an augmentation does. A subclass that overrides one does not inherit its parent's law.
_BEHAVIOUR = ("__call__", "forward", "perturb", "draw", "stage", "rescales", "strength")
_TRAIN_ON_FINITE = "Train on a finite number of copies instead"


class Law(NamedTuple):
    """The distribution of one feature of one copy, given the feature's clean pre-activation h and the activation σ.

    An augmentation of the inputs sets only ``std``. One of a later stage sets the other fields.
    """

    std: float = 0.0  # of Gaussian noise on the inputs, which makes the feature σ(h + std·v) for a standard normal v
    drop: float = 0.0  # the probability that the feature is dropped
    gain: float = 1.0  # a feature that is kept becomes gain·σ(h)
    drops_to_rest: bool = False  # whether a dropped feature becomes σ(0), the activation's resting value, instead of 0
    added: float = 0.0  # the std of Gaussian noise that is then added to the feature


@functools.lru_cache(16)
def _on_gpu(levels: bytes, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return float64 strengths, given as bytes, on a GPU. They are kept, since each copy to it makes the host wait."""
    return torch.tensor(np.frombuffer(levels).reshape(shape), dtype=dtype, device=device)


class Augmentation(nn.Module):
    """The base class of modules that perturb a batch at random in training mode, and leave it alone in eval mode.

    ``level`` is the strength. It is usually one number. The theory also accepts an array of strengths to predict at,
    and Gaussian noise accepts an array with a strength for each column.

    A subclass defines ``draw`` and ``perturb``, or else ``forward``. To work with ``copies=inf`` and the theory, it
    defines ``law`` too. A class with ``draw``, ``perturb`` and ``law`` must perturb each entry independently.
    """

    method: ClassVar[str]  # its name in the key ``methods``
    stage: ClassVar[str] = "input"  # where it acts: one of STAGES
    level_name: ClassVar[str] = "strength"  # what its strength is called, such as "std" or "rate"
    strongest_level: ClassVar[float] = math.inf  # beyond which it perturbs no more, so that tuning need not look there
    level_bound: ClassVar[float] = math.inf  # the strength must be below this
    # The strengths that tuning tries by default. They make the key tuning.<level_name>, which must not exist yet.
    candidates: ClassVar[tuple[float, ...]] = ()
    distribution_is_exact: ClassVar[bool] = True  # False if ``law`` holds only in the limit of many inputs
    rescales: ClassVar[bool] = False  # for dropout: whether the kept entries are divided by 1 - rate
    needs_images: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False  # whether a fit must estimate it from its own training samples and labels
    allows_column_strengths: ClassVar[bool] = False  # whether a fit can use a different strength for each column
    has_candidates = False  # whether the strength is a list, from which ``compare`` and the estimators choose
    batching: Calls | None = None  # how a user's code must be called; None until it has been tried on a batch

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.level = level

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "is_listed" in state:  # the name of ``has_candidates`` in pickles of formats 2 and 3
            state["has_candidates"] = state.pop("is_listed")
        super().__setstate__(state)

    @property
    def level(self) -> float | Array:
        """The strength, as a number or an array."""
        return self._level

    @level.setter
    def level(self, value: Any) -> None:
        array = check_range(self.level_name, value, below=self.level_bound)
        self._level = array if array.ndim else float(array)
        self.has_candidates = isinstance(value, list | tuple)

    @property
    def strength(self) -> float:
        """The strength as a single number. Raises ``ValueError`` if it is an array."""
        # A subclass may redefine std or rate.
        level = self.level if self.level_name == "strength" else getattr(self, self.level_name, self.level)
        return level if isinstance(level, float) else single(self.level_name, level)

    @property
    def title(self) -> str:
        """The name by which messages refer to this augmentation."""
        return type(self).__name__

    @property
    def per_column(self) -> bool:
        """Whether the strength is an array, which a fit reads as one strength for each column."""
        return getattr(self.level, "ndim", 0) > 0

    def column_levels(self, values: Tensor) -> Tensor:
        """Return the strength of each column, as a tensor that broadcasts against the batch ``values``.

        Raises ``ValueError`` if the strengths do not fit the shape of a sample, or if this class takes only one.
        """
        if not self.allows_column_strengths:
            single(self.level_name, self.level)
        sample_shape, level = values.shape[1:], np.asarray(self.level)
        if values.is_cuda:
            levels = _on_gpu(level.tobytes(), level.shape, values.dtype, values.device)
        else:
            levels = values.new_tensor(level)
        if levels.ndim == 1 and len(levels) == sample_shape.numel():
            return levels.view(sample_shape)
        # Otherwise the strengths need axes of their own that broadcast, such as (channels, 1, 1) for an image.
        if levels.ndim == 1 or levels.shape[-1] not in (1, sample_shape[-1]) or sample_shape.numel() % levels.numel():
            raise ValueError(
                f"{self.level_name} must be a single number here, or one for each column, but it has the shape "
                f"{tuple(levels.shape)} and a sample has the shape {tuple(sample_shape)}. To give each channel of an "
                "image a value, shape it as (channels, 1, 1). To tune over its values, pass them as a list to compare "
                "or to an estimator"
            )
        return levels

    @property
    def stages(self) -> list[str]:
        """The stages of the model at which it acts, in order. Only a chain has more than one."""
        return [self.stage]

    @property
    def layers(self) -> list[str]:
        """The names or patterns of the network's layers at which it acts."""
        return []

    def steps(self, samples: int, generator: torch.Generator | None = None, device: torch.device = CPU) -> list[Step]:
        """Return the (stage, function) pairs that augment one batch, in the order in which to apply them.

        ``samples`` is the size of that batch. A ``generator`` must be on ``device``.
        """
        return [(self.stage, functools.partial(self.applied, generator=generator))]

    def applied(self, values: Any, generator: torch.Generator | None = None) -> Any:
        """Return the batch ``values`` augmented, with an independent random draw for every sample.

        The package's own classes already draw for each sample, and are simply called. A user's subclass might draw once
        for the whole batch, ignore the ``generator``, or work on only one device, so this takes care of all three.
        """
        if type(self).__module__.startswith("torch_noiseinj.") or not self.training:
            return self(values) if generator is None else self(values, generator)
        augment = functools.partial(self.with_own_draws, self)
        with seeded_by(generator, values):
            if not isinstance(values, Tensor):
                return augment(values)
            return self.caller(augment, values).to(values.device)

    @functools.cached_property
    def caller(self) -> Caller:
        """Remembers on which device and in which dtype a user's code takes its batches."""
        return Caller(f"the augmentation {self.title}")

    def with_own_draws(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Apply a user's ``function`` to a batch so that each sample gets an independent draw, and check the result.

        The first batch is used to find out whether the function can take whole batches or needs a call for each sample.
        The answer is remembered, so an augmentation must always pass the same function.
        """

        def checked_function(samples: Any) -> Any:
            return same_batch(self.title, samples, function(samples))

        if len(batch) < 2:
            return checked_function(batch)
        if self.batching is None:  # the function has not been tried out yet
            # This call makes a faulty function fail on the user's own batch, and not on one that the probes made up.
            with seeded(getattr(batch, "device", CPU), 0):
                checked_function(batch.clone() if isinstance(batch, Tensor) else list(batch))
            self.batching = choose_calls(checked_function, batch)
        return transform_with_calls(checked_function, batch, self.batching)

    @classmethod
    def law(cls, level: float) -> Law:
        """Return the exact distribution of a perturbed feature at the strength ``level``. Defining this is optional."""
        raise NotImplementedError

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Return the random numbers that ``perturb`` needs for a tensor of this ``shape``, whatever its dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define draw and perturb, or else forward")

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        """Return ``values`` perturbed by the random numbers in ``draw``, which come from the method of that name."""
        raise NotImplementedError(f"{type(self).__name__} defines draw, so it must define perturb too")

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return values
        if not isinstance(values, Tensor):
            raise ValueError(
                f"{self.title} needs numbers in a tensor, but got a {type(values).__name__}. For texts, perturb their "
                "features instead, for example with InvertedDropout or FeatureNoise"
            )
        if not values.is_floating_point():
            values = values.to(torch.get_default_dtype())
        return self.perturb(values, self.draw(values.shape, values.device, generator))

    def extra_repr(self) -> str:
        return f"{self.level_name}={self.level}"


class InputsToFeatures(Augmentation):
    """An augmentation together with the model that it acts in, as one step from inputs to perturbed features."""

    stage = "whole"
    level_name = "level"

    def __init__(self, compute: Callable[[Any], Tensor], title: str) -> None:
        super().__init__(1.0)
        # A function, and not submodules, so that train() and eval() on this module do not reach the model.
        self._compute, self._title = compute, title

    @property
    def title(self) -> str:
        return self._title

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self._compute(values)


def drawn_by(generator: torch.Generator | None) -> dict[str, Any]:
    """Return the keyword arguments that make a function such as ``torch.rand`` use this ``generator``, if there is one.

    Passing ``generator=None`` itself would make ``torch.compile`` fail when the sizes vary.
    """
    return {} if generator is None else {"generator": generator}


def seeded_by(generator: torch.Generator | None, values: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context that seeds the global random generators from ``generator``, and restores them afterwards.

    This lets a generator control a user's code that does not accept one. It must be on the device of ``values``.
    Without a generator, the context does nothing.
    """
    if generator is None:
        return contextlib.nullcontext()
    device = getattr(values, "device", CPU)
    seed = int(torch.randint(2**62, (), device=device, generator=generator))
    return seeded(device, seed)


def is_called_for_each_sample(augmentation: Augmentation | None) -> bool:
    """Whether any part of the augmentation has turned out to need a separate call for each sample, which is slow."""
    parts = () if augmentation is None else augmentation.modules()
    return any(getattr(part, "batching", None) in (Calls.EACH_ALONE, Calls.EACH_IN_GROUP) for part in parts)


def staged(augmentation: Augmentation | None, samples: int, device: torch.device = CPU) -> Callable[[str, Any], Any]:
    """Return a function ``augment(stage, values)`` that applies whatever the augmentation does at that stage.

    A model calls it at each of its stages. It serves a single batch of so many ``samples``, because some random
    choices, such as which samples ``Sometimes`` perturbs, are made here and then shared between the stages.
    """
    steps = [] if augmentation is None else augmentation.steps(samples, device=device)

    def augment(stage: str, values: Any) -> Any:
        for step_stage, step in steps:
            if step_stage == stage:
                values = step(values)
        return values

    return augment


def same_batch(name: str, batch: Any, result: Any) -> Any:
    """Check the ``result`` that the augmentation ``name`` made of a ``batch``, and convert it to match that batch.

    Texts must stay as many texts. A tensor must keep its shape and stay finite, and is returned in the batch's dtype
    and on its device. The exception is a batch of bytes, whose result is returned in float32.
    """
    if isinstance(batch, list):
        is_texts = isinstance(result, list) and all(isinstance(text, str) for text in result)
        if not is_texts or len(result) != len(batch):
            raise ValueError(f"the augmentation {name} got a list of {len(batch)} texts, and must return as many")
        return result
    if isinstance(result, np.ndarray):
        result = torch.tensor(result.copy())
    if not isinstance(result, Tensor) or result.shape != batch.shape:
        returned = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"the augmentation {name} must keep the shape of a batch, but it turned {tuple(batch.shape)} "
            f"into {returned}"
        )
    if not result.isfinite().all():
        raise ValueError(f"the augmentation {name} returned NaN or infinity; it must return finite numbers")
    if batch.dtype == torch.uint8:  # these are pixels, for which fractions make sense
        return result.to(batch.device, torch.float32)
    if result.is_floating_point() and not batch.is_floating_point():
        raise ValueError(
            f"the augmentation {name} made fractions of integer inputs, which are taken for IDs such as tokens. If "
            "they are quantities instead, pass them as floats"
        )
    return result.to(batch)


def why_no_distribution(augmentation: Augmentation | type[Augmentation]) -> str | None:
    """Say why the exact distribution of this augmentation is unknown, or return ``None`` if its ``law`` describes it.

    Either no class defines a ``law``, or a subclass has changed the behaviour of the class that defines it.
    """
    name = augmentation.__name__ if isinstance(augmentation, type) else augmentation.title
    defining_class: type[Augmentation] = owner(augmentation, "law")
    if defining_class is Augmentation:
        return f"{name} defines no law"
    if changed := overridden(augmentation, defining_class, (*_BEHAVIOUR, defining_class.level_name)):
        return f"{name} overrides {' and '.join(changed)}, so the law of {defining_class.__name__} does not describe it"
    return None


def has_known_distribution(augmentation: Augmentation | type[Augmentation] | None) -> bool:
    """Whether the exact distribution of its copies is known, as ``copies=inf`` and the theory need. True for None."""
    return augmentation is None or why_no_distribution(augmentation) is None


def no_distribution_error(needed_by: str, reason: str, advice: str = _TRAIN_ON_FINITE) -> ValueError:
    """Return the error for a setting, ``needed_by``, that needs a distribution which is unknown for that ``reason``."""
    return ValueError(
        f"{needed_by} needs the law of the augmentation, that is, its exact distribution, but {reason}. {advice}"
    )


def check_has_distribution(
    augmentation: Augmentation | type[Augmentation] | None, needed_by: str, advice: str = _TRAIN_ON_FINITE
) -> None:
    """Raise ``ValueError`` unless the augmentation's exact distribution is known. ``needed_by`` begins the message."""
    if augmentation is not None and (reason := why_no_distribution(augmentation)):
        raise no_distribution_error(needed_by, reason, advice)


def distribution_at(augmentation: Augmentation, level: float) -> Law:
    """Return the augmentation's distribution at the strength ``level``, after checking that it suits its stage.

    At the input stage it may set only ``std``, the noise on the inputs. At a later stage it may not set ``std``, and it
    may scale the kept features (by ``gain``) only if it drops some.
    """
    distribution = augmentation.law(level)
    if augmentation.stage == "input":
        suits_stage = distribution.drop == distribution.added == 0 and distribution.gain == 1
    else:
        suits_stage = distribution.std == 0 and (distribution.drop > 0 or distribution.gain == 1)
    if not suits_stage:
        raise ValueError(
            f"{type(augmentation).__name__}.law returned {distribution}, which cannot hold at stage "
            f"{augmentation.stage!r}. At the input stage, a law may set only std. At a later stage it may not set std, "
            "and may set gain only together with drop"
        )
    return distribution


def distribution_of(augmentation: Augmentation | None, needed_by: str) -> Law:
    """Return the exact distribution of the augmentation's copies. If that is unknown, raise, naming ``needed_by``."""
    check_has_distribution(augmentation, needed_by)
    return Law() if augmentation is None else distribution_at(augmentation, augmentation.strength)


def acts_entrywise(augmentation: Augmentation) -> bool:
    """Whether it perturbs all entries independently and alike, through ``draw`` and ``perturb``.

    A fit may then call those two methods on any part of a batch, instead of calling the module on the whole.
    """
    if augmentation.per_column or not has_known_distribution(augmentation):
        return False
    return not overridden(augmentation, Augmentation, ("__call__", "forward"))


def drops(augmentation: Augmentation) -> bool:
    """Whether an augmentation with a known distribution is a dropout, which masks entries, rather than added noise."""
    is_input_dropout = not augmentation.distribution_is_exact  # it approximates the mask by Gaussian noise
    return is_input_dropout or augmentation.law(0.5).drop > 0  # any strength above 0 would tell


def keeps_zeros(augmentation: Augmentation) -> bool:
    """Whether the augmentation is sure to leave zeros at zero, so that only the other entries need copies."""
    return acts_entrywise(augmentation) and drops(augmentation)


def would_fill_in_zeros(augmentation: Augmentation, has_limit: bool) -> str:
    """Return the message that refuses the augmentation for sparse inputs.

    ``has_limit`` says that the caller supports ``copies=inf``, which draws no copies, so the message can suggest that.
    """
    name = getattr(augmentation, "method", augmentation.title)
    or_limit = ", or copies=inf" if has_limit and has_known_distribution(augmentation) else ""
    return f"{name} may fill in the zeros of sparse inputs, which would make them dense. Use input_dropout{or_limit}"


def check_keeps_zeros(augmentation: Augmentation | None, has_limit: bool = True) -> None:
    """Raise ``ValueError`` unless the augmentation is sure to leave zeros at zero, as sparse inputs need."""
    if augmentation is not None and not keeps_zeros(augmentation):
        raise ValueError(would_fill_in_zeros(augmentation, has_limit))
