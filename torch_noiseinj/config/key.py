"""What the declaration of a key says, besides its type. Its default is in ``conf/config.yaml``.

A key is declared as a field of a model, with a ``Key`` in its annotation. A run's identity, what is inherited when it
is resumed, how the command line quotes a value, and which jobs of a sweep can be paired all follow from that.
"""

import enum
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pydantic


class Effect(enum.Enum):
    """What another value of a key changes."""

    TRIALS = "the measurements of every trial"
    CONTENTS = "the samples that are read, which a digest of them then shows"
    TUNING = "the measurements of those points that are tuned"
    POINTS = "which points the run has; more values only add points"
    USER_CODE = "the measurements of those points that use a user's code"
    EXTRAS = "only what is measured on top, which can be added to finished trials"
    SCHEDULE = "only how many trials are done, or on which device"
    REPORTS = "only the reports"
    PLACE = "only where one process writes, and which trials it does"


@dataclass(frozen=True, kw_only=True)
class Key:
    """The declaration of a key of the configuration: what it affects, and where it applies."""

    effect: Effect = Effect.TRIALS
    # Whether it changes the samples or their scoring, so that results with different values cannot be paired.
    changes_samples: bool = False
    # For a key that a data source has to list in its ``keys``: what happens if it is set for another source.
    elsewhere: Literal["refused", "ignored"] | None = None
    instead: str = ""  # what the message that refuses it for another source advises
    # For a key that only some files or samples have a use for: which those are, in words.
    only_for: str = ""
    # For text that the command line takes as it is typed: a path, a column's name, other text, or a list of texts.
    # In a list of patterns, even what looks like a number is text.
    text: Literal["path", "name", "other", "list", "patterns"] | None = None


class Role(enum.Enum):
    """How a swept key takes part in a comparison."""

    MODEL = "methods are compared for each of its values, in a chart of their own"
    DATA = "it changes the samples that a trial draws; methods are compared for each of its values"
    CONDITION = "it acts only on the test inputs, and each of its values gets a chart of its own"
    SIZE = "methods are compared for each of its values, along an axis"
    TREATMENT = "its values are what is compared"


class Span(NamedTuple):
    """A range of a key's values."""

    low: float
    high: float
    is_logarithmic: bool = False
    is_whole: bool = False


@dataclass(frozen=True, kw_only=True)
class Swept(Key):
    """A key that takes a list. Each point of a run has one of its values."""

    values: Any  # the type of the list
    key: str = ""  # its dotted name in the configuration, if that is not the name of the point's field
    effect: Effect = Effect.POINTS
    role: Role = Role.MODEL
    theory_applies: bool = False  # at other values than its default
    theory_has_limits: bool = False  # if it applies: whether that is only for some values, or with some other keys
    counts_copies: bool = False  # then it has a limit, and no effect in a run that perturbs nothing
    always_named: bool = False  # in a run's title, even at its default
    is_axis: bool = False  # whether a chart can have it on its x axis
    span: Span | None = None  # the range that a map from the theory covers along it, if it can be a map's axis
    only_for_methods: tuple[str, ...] = ()  # if it is a setting of some methods. Other points have None for it


def declarations(model: type[pydantic.BaseModel]) -> dict[str, Key]:
    """The keys that a model declares, by their dotted names. A group that is declared as a whole counts as one key."""
    keys = {}
    for name, field in model.model_fields.items():
        if declared := [note for note in field.metadata if isinstance(note, Key)]:  # from Annotated[type, Key(...)]
            keys[name] = declared[0]
        elif isinstance(field.annotation, type) and issubclass(field.annotation, pydantic.BaseModel):  # a group
            keys |= {f"{name}.{inner}": key for inner, key in declarations(field.annotation).items()}
    return keys
