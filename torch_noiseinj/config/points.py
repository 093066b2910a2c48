"""A point: one setting that a run measures. Its fields declare the keys that take lists."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import model_validator

from torch_noiseinj._util.checks import check_copies, check_number, single
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.key import Role, Swept, declarations
from torch_noiseinj.config.types import Numbers, Ratios, Tunable, names, numbers, whole_number

_Copies = Annotated[list[float], numbers(lambda name, value: single(name, check_copies(value)), whole=True)]
_Ridges = Annotated[Tunable, numbers(check_number, tunable=True)]
_Widths = Annotated[list[int], numbers(whole_number, whole=True)]


def _named(key: str, **traits: Any) -> Swept:
    """Declare a swept key whose values are names in a registry. What a name stands for decides if it has a theory."""
    return Swept(values=Annotated[list[str], names(key)], theory_applies=True, **traits)


def _covered(values: Any, role: Role, **traits: Any) -> Swept:
    """Declare a swept key that is an argument of the theory, so that every value of it has a prediction."""
    return Swept(values=values, role=role, theory_applies=True, **traits)


class Condition(NamedTuple):
    """What happens to the test inputs."""

    test_std: float = 0.0
    corruption: str = ""

    @property
    def is_corrupted(self) -> bool:
        return bool(self.test_std or self.corruption)

    def key(self, baseline: str) -> str:
        """The name under which a trial stores a baseline's scores in this condition."""
        return f"{baseline}/{self.corruption}/{self.test_std!r}" if self.is_corrupted else baseline


class Setup(NamedTuple):
    """What decides whether the theory covers a point on Gaussian data."""

    model: tuple[tuple[str, Any], ...]  # each of the THEORY_KEYS with its value
    method: str
    has_user_code: bool


class Point(Model):
    """One setting that a run measures in every trial: a method with its strength, a model, and their sizes.

    The strength or the ridge is ``None`` where each trial chooses its own by cross-validation.
    """

    panel: str
    method: str
    level: float | None  # the method's strength
    formulation: Annotated[str, _named("formulation", role=Role.TREATMENT, elsewhere="refused")]
    features: Annotated[str, _named("features")]
    # These two are None for features that have no use for them.
    activation: Annotated[str | None, _named("activation", always_named=True)]
    feature_matrix: Annotated[str | None, _named("feature_matrix", label="matrix")]
    bias_std: Annotated[float, Swept(values=Numbers)]
    loss: Annotated[str, _named("loss")]
    input_dim: int
    samples_per_dim: Annotated[float, _covered(Ratios, Role.SIZE, changes_samples=True, elsewhere="refused")]
    features_per_sample: Annotated[float, _covered(Ratios, Role.SIZE)]
    samples: int
    num_features: Annotated[int, _covered(_Widths, Role.SIZE, label="width")]
    copies: Annotated[float, _covered(_Copies, Role.TREATMENT)]
    ridge: Annotated[float | None, _covered(_Ridges, Role.TREATMENT)]
    level_tuned: bool
    ridge_tuned: bool
    fixed_width: bool  # num_features was given, rather than features_per_sample
    test_std: Annotated[float, _covered(Numbers, Role.CONDITION)]
    corruption: str = ""
    parameter: str | None = None  # of a custom method, the one that is its level; "" if it has none
    plain_at_zero: bool = True  # whether level 0 changes nothing
    note: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, fields: Any) -> Any:
        """Fill in the default of each swept key that is missing, as in a point stored before that key existed."""
        lacking = [name for name in (*MODEL_KEYS, *CONDITION_KEYS) if name not in fields]
        return {name: default_of(name) for name in lacking} | fields

    def values(self, fields: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(getattr(self, field) for field in fields)

    @property
    def setup(self) -> Setup:
        """Those of the point's settings that decide whether the theory covers it."""
        model = tuple(zip(THEORY_KEYS, self.values(THEORY_KEYS), strict=True))
        return Setup(model, self.method, self.parameter is not None or bool(self.corruption))

    @property
    def condition(self) -> Condition:
        return Condition(self.test_std, self.corruption)

    @property
    def level_name(self) -> str:
        """What the method calls its strength, such as ``std``. It is empty for a method without one."""
        if self.parameter is not None or self.method == "none":
            return self.parameter or ""
        return choices_of("methods")[self.method].level_name

    @property
    def tuned(self) -> bool:
        """Whether its strength or its ridge was set to ``tuned``."""
        return self.level_tuned or self.ridge_tuned

    def as_asked(self) -> Self:
        """The point without the values that the theory's tuning has filled in."""
        level = None if self.level_tuned else self.level
        ridge = None if self.ridge_tuned else self.ridge
        return self.model_copy(update={"level": level, "ridge": ridge, "note": ""})


SWEPT_KEYS = {name: key for name, key in declarations(Point).items() if isinstance(key, Swept)}
MODEL_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.MODEL)
CONDITION_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.CONDITION)
THEORY_KEYS = ("features", "loss", *(name for name, key in SWEPT_KEYS.items() if not key.theory_applies))
# The fields in which points differ whose methods are not compared with each other. Each combination has its own charts.
FACET_FIELDS = ("panel", *MODEL_KEYS, *CONDITION_KEYS, "corruption")
# The fields that together tell any two points of a run apart.
SETTING_FIELDS = ("method", "level", *SWEPT_KEYS, "samples", "panel", "corruption")
# Points that differ in one of these were not measured on the same samples.
SAMPLE_FIELDS = ("samples", *(name for name, key in SWEPT_KEYS.items() if key.changes_samples))


def label_of(field: str) -> str:
    """The heading of a field's column in a typeset table."""
    return (field in SWEPT_KEYS and SWEPT_KEYS[field].label) or field.replace("_", " ")
