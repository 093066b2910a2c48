"""Which augmentations the theory covers: those with a known distribution, and some chains of two of them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_noiseinj._util.overrides import class_of, overridden
from torch_noiseinj.augment.base import Augmentation, Law, distribution_at, no_distribution_error, why_no_distribution
from torch_noiseinj.augment.composed import Chain, Sometimes
from torch_noiseinj.augment.methods import AUGMENTATIONS
from torch_noiseinj.augment.noise_dropout import NoiseDropout

_CHAIN_BEHAVIOUR = ("__call__", "forward", "steps", "stages")  # a subclass that overrides one is no plain chain


def _is_plain_chain(augmentation: Augmentation | type[Augmentation]) -> bool:
    """Whether it is a chain that does nothing but apply each of its parts in turn."""
    return issubclass(class_of(augmentation), Chain) and not overridden(augmentation, Chain, _CHAIN_BEHAVIOUR)


class Named(NamedTuple):
    """The arguments from which ``make_augmentation`` makes a built-in augmentation."""

    method: str
    level: float
    settings: dict[str, float]


def as_built_in(augmentation: Augmentation | None) -> Named | None:
    """Describe an object such as ``GaussianNoise(0.5)`` by its method's name; ``None`` if that would not rebuild it."""
    if augmentation is None or type(augmentation) not in AUGMENTATIONS.values() or augmentation.layers:
        return None
    for part in parts_of(augmentation):
        is_changed = overridden(part, type(part), ["forward", "draw", "perturb"])
        if is_changed or part.per_column or not type(part).__module__.startswith("torch_noiseinj."):
            return None
    settings = {"rate": float(augmentation.rate)} if isinstance(augmentation, NoiseDropout) else {}
    if settings or not isinstance(augmentation, Chain):
        return Named(augmentation.method, augmentation.strength, settings)
    return None


def parts_of(augmentation: Augmentation) -> list[Augmentation]:
    """Return the augmentations that a chain applies in turn, with inner chains unpacked. Any other is its only part."""
    if isinstance(augmentation, Chain) and _is_plain_chain(augmentation):
        return [inner for part in augmentation.parts for inner in parts_of(part)]
    return [augmentation]


def why_no_theory_for(augmentation: Augmentation | type[Augmentation] | None) -> str | None:
    """Say why the theory cannot predict an augmentation, or a class of them. Return ``None`` if it can."""
    if augmentation is None:
        return None
    if issubclass(class_of(augmentation), Sometimes):
        return "Sometimes defines no law, since it mixes clean and perturbed copies"
    if not _is_plain_chain(augmentation):
        return why_no_distribution(augmentation)
    if isinstance(augmentation, type):
        is_known = issubclass(augmentation, NoiseDropout)
        return None if is_known else f"the class {augmentation.__name__} defines no law; only its parts can"
    parts = parts_of(augmentation)
    for part in parts:
        if reason := why_no_theory_for(part):
            return reason
    on_inputs = sum(part.stage == "input" for part in parts)
    if on_inputs > 1 or len(parts) - on_inputs > 1:
        return (
            f"the chain of {', '.join(part.title for part in parts)} has no known law. A chain may have one "
            "augmentation of the inputs and one of a later stage, as Chain(GaussianNoise(0.5), Dropout(0.2)) has"
        )
    return None


def check_has_theory(augmentation: Augmentation | type[Augmentation] | None) -> None:
    """Raise ``ValueError`` unless the theory can predict this augmentation."""
    if reason := why_no_theory_for(augmentation):
        raise no_distribution_error("the theory", reason)


def joint_distribution(parts: Sequence[Augmentation], levels: Sequence[float]) -> Law:
    """Return the distribution of a feature when the ``parts`` of a chain act in turn, at the strengths ``levels``.

    There is at most one part on the inputs, which gives the ``std``, and then at most one of a later stage, which gives
    all other fields.
    """
    distribution = Law()
    for part, level in zip(parts, levels, strict=True):
        of_part = distribution_at(part, level)
        distribution = of_part if part.stage == "input" else of_part._replace(std=distribution.std)
    return distribution
