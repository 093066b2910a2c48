"""A point: one setting that a run measures. Its fields declare the keys that take lists."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

from pydantic import model_validator

from torch_noiseinj._util.checks import check_copies, check_number, single
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.key import Role, Span, Swept, declarations
from torch_noiseinj.config.types import LayerNames, Numbers, Ratios, Switches, Tunable, names, numbers, whole_number

_Copies = Annotated[list[float], numbers(lambda name, value: single(name, check_copies(value)), whole=True)]
_Ridges = Annotated[Tunable, numbers(check_number, tunable=True)]
_Classes = Annotated[list[int], numbers(partial(whole_number, least=2), whole=True)]
_Distributions = Annotated[list[str], names("distribution", "gaussian")]
_Counts = Annotated[list[int], numbers(whole_number, whole=True)]


def _test_copies(name: str, value: Any) -> float:
    """Check a number of copies to average over at test time: 0 for the clean input, a whole number, or inf."""
    return math.inf if value == math.inf else float(whole_number(name, value, least=0))


def _finite(name: str, value: Any) -> float:
    """Check that a value is a finite number, of either sign."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def _spread(name: str, value: Any) -> float:
    """Check a ratio of the largest variance to the smallest."""
    if (spread := check_number(name, value)) < 1:
        raise ValueError(f"{name} is the largest variance over the smallest, so it must be at least 1, got {spread:g}")
    return spread


def _list_of(check: Callable[[str, Any], float], whole: bool = False) -> Any:
    """Return the type of a list of numbers, each of which must pass ``check``."""
    return Annotated[list[float], numbers(check, whole=whole)]


def _of_samples(values: Any, role: Role = Role.DATA, **traits: Any) -> Swept:
    """Declare a swept key that changes the samples of some data sources, and is refused for the others."""
    return _covered(values, role, changes_samples=True, elsewhere="refused", is_axis=True, **traits)


def _named(key: str, importable: bool = False, **traits: Any) -> Swept:
    """Declare a swept key whose values are names in a registry. What a name stands for decides if it has a theory."""
    return Swept(values=Annotated[list[str], names(key, importable=importable)], theory_applies=True, **traits)


def _covered(values: Any, role: Role, **traits: Any) -> Swept:
    """Declare a swept key that is an argument of the theory, so that every value of it has a prediction."""
    return Swept(values=values, role=role, theory_applies=True, **traits)


def _of_copies(values: Any, **traits: Any) -> Swept:
    """Declare a swept key that counts perturbed copies of a sample."""
    return _covered(values, Role.TREATMENT, is_axis=True, counts_copies=True, **traits)


class Condition(NamedTuple):
    """What is done to a trial's samples: to its test inputs, and on given data to its training part.

    Each condition has baselines and a recommendation of its own.
    """

    test_std: float = 0.0
    corruption: str = ""
    label_noise: float = 0.0
    train_samples: int | None = None
    shots: int | None = None

    @property
    def is_corrupted(self) -> bool:
        """Whether the test inputs are changed."""
        return bool(self.test_std or self.corruption)

    @property
    def changes_training(self) -> bool:
        """Whether the training part has noisy labels, or fewer samples."""
        return bool(self.label_noise or self.train_samples)

    def key(self, baseline: str) -> str:
        """The name under which a trial stores a baseline's scores in this condition."""
        name = f"{baseline}/{self.corruption}/{self.test_std!r}" if self.is_corrupted else baseline
        return f"{name}, trained on {self.train_samples}/{self.label_noise!r}" if self.changes_training else name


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
    features: Annotated[str, _named("features", theory_has_limits=True)]
    # These two are None for features that have no use for them.
    activation: Annotated[str | None, _named("activation", importable=True, always_named=True)]
    feature_matrix: Annotated[str | None, _named("feature_matrix")]
    bias_std: Annotated[float, Swept(values=Numbers)]
    depth: Annotated[int, Swept(values=_Counts)]
    loss: Annotated[str, _named("loss", theory_has_limits=True)]
    # If the features train too, ``ridge`` is their weight decay, and fresh draws make ``copies`` infinite.
    train_features: Annotated[bool, Swept(values=Switches)]
    input_dim: int
    # The variances of synthetic inputs, where the teacher's signal lies among them, and the noise on its labels.
    # On data that has no use for one of these keys, a point has the value given here, whatever conf/ says.
    spread: Annotated[
        float, _of_samples(_list_of(_spread), key="inputs.spread", span=Span(1, 1000, True), theory_has_limits=True)
    ] = 1.0
    power: Annotated[float, _of_samples(Numbers, key="inputs.power", span=Span(0, 1), theory_has_limits=True)] = 0.0
    alignment: Annotated[float, _of_samples(_list_of(_finite), key="inputs.alignment", span=Span(-0.5, 2.5))] = 1.0
    flip_prob: Annotated[
        float, _of_samples(Numbers, key="teacher.flip_prob", span=Span(0, 0.4), instead="set label_noise")
    ] = 0.0
    noise_std: Annotated[
        float, _of_samples(Numbers, key="teacher.noise_std", span=Span(0, 2), instead="set label_noise")
    ] = 0.0
    classes: Annotated[int, _of_samples(_Classes, key="mixture.classes")] = 4
    separation: Annotated[float, _of_samples(Numbers, key="mixture.separation")] = 2.0
    # On given data: the noise that is put on the training labels, and how many training rows are kept (None: all).
    label_noise: Annotated[float, _of_samples(Numbers, instead="set teacher.flip_prob or teacher.noise_std")] = 0.0
    train_samples: Annotated[int | None, _of_samples(_Counts, Role.SIZE, instead="set samples_per_dim")] = None
    samples_per_dim: Annotated[float, _of_samples(Ratios, Role.SIZE, span=Span(0.25, 16, True))]
    features_per_sample: Annotated[float, _covered(Ratios, Role.SIZE, is_axis=True, span=Span(0.1, 10, True))]
    samples: int
    num_features: Annotated[int, _covered(_Counts, Role.SIZE, span=Span(30, 3000, True, True))]
    copies: Annotated[float, _of_copies(_Copies, span=Span(1, 1000, True, True))]
    # The prediction is the mean output over so many perturbed copies of the test input. 0 takes the clean input.
    test_copies: Annotated[
        float, _of_copies(_list_of(_test_copies, True), span=Span(0, 64, False, True), theory_has_limits=True)
    ]
    # The rate of the dropout that follows the noise. The method's ``level`` is the noise's std.
    dropout_rate: Annotated[
        float | None,
        _covered(
            _list_of(partial(check_number, below=1)),
            Role.TREATMENT,
            key="noise_dropout.rate",
            only_for_methods=("noise_dropout",),
            span=Span(0, 0.9),
        ),
    ] = None
    # Of the noise, if it is not Gaussian.
    distribution: Annotated[
        str | None,
        Swept(values=_Distributions, role=Role.TREATMENT, key="noise.distribution", only_for_methods=("noise",)),
    ] = None
    # The name or the pattern of the network's layers that the method perturbs.
    layer: Annotated[
        str | None,
        _covered(LayerNames, Role.TREATMENT, only_for_methods=("layer_noise", "layer_dropout"), text="patterns"),
    ] = None
    ridge: Annotated[float | None, _covered(_Ridges, Role.TREATMENT, is_axis=True, span=Span(1e-4, 100, True))]
    level_tuned: bool
    ridge_tuned: bool
    fixed_width: bool  # num_features was given, rather than features_per_sample
    test_std: Annotated[float, _covered(Numbers, Role.CONDITION, span=Span(0, 2), theory_has_limits=True)]
    # The training samples of each class. ``train_samples`` then has their total.
    shots: Annotated[int | None, _of_samples(_Counts, Role.SIZE, instead="set samples_per_dim")] = None
    corruption: str = ""
    parameter: str | None = None  # of a custom method, the one that is its level; "" if it has none
    plain_at_zero: bool = True  # whether level 0 changes nothing
    # If the user's method or corruption is just a built-in one: the fields that would name it so, with their values.
    built_in: tuple[tuple[str, str | float | None], ...] = ()
    note: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, fields: Any) -> Any:
        """Fill in the default of each swept key that is missing, as in a point stored before that key existed."""
        lacking = [name for name in SWEPT_KEYS if name not in fields and cls.model_fields[name].is_required()]
        return {name: default_value(name) for name in lacking} | fields

    def values(self, fields: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(getattr(self, field) for field in fields)

    @property
    def setup(self) -> Setup:
        """Those of the point's settings that decide whether the theory covers it."""
        point = self.by_built_in_names()
        model = tuple(zip(THEORY_KEYS, point.values(THEORY_KEYS), strict=True))
        return Setup(model, point.method, has_user_code=point.has_custom_method or bool(point.corruption))

    def by_built_in_names(self) -> Self:
        """Return the point as the theory knows it, with an object such as ``GaussianNoise(0.5)`` given by its name."""
        return self.model_copy(update={**dict(self.built_in), "built_in": ()}) if self.built_in else self

    @property
    def has_custom_method(self) -> bool:
        """Whether its method is a user's own, from the key ``custom``."""
        return self.parameter is not None

    @property
    def condition(self) -> Condition:
        return Condition(self.test_std, self.corruption, self.label_noise, self.train_samples, self.shots)

    @property
    def data_settings(self) -> dict[str, Any]:
        """Those of its fields that decide which samples a trial draws, besides their size."""
        return {name: getattr(self, name) for name in (*DATA_KEYS, "train_samples", "shots")}

    @property
    def training_size_key(self) -> str:
        """The key by which the user limits its training samples on given data."""
        return "shots" if self.shots else "train_samples"

    @property
    def method_settings(self) -> dict[str, Any]:
        """The arguments of its augmentation other than the strength, such as the ``rate`` of ``noise_dropout``."""
        if self.has_custom_method:
            return {}
        own_fields = [field for field, key in METHOD_KEYS.items() if self.method in key.only_for_methods]
        # An argument's name is the last part of its key: the field ``dropout_rate`` has the key ``noise_dropout.rate``.
        settings = {key_of(field).rpartition(".")[2]: getattr(self, field) for field in own_fields}
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def level_name(self) -> str:
        """What the method calls its strength, such as ``std``. It is empty for a method without one."""
        if self.has_custom_method or self.method == "none":
            return self.parameter or ""
        return choices_of("methods")[self.method].level_name

    @property
    def averages_predictions(self) -> bool:
        """Whether it predicts by a mean over perturbed copies of the test input."""
        return self.test_copies > 0

    @property
    def tuned(self) -> bool:
        """Whether its strength or its ridge was set to ``tuned``."""
        return self.level_tuned or self.ridge_tuned

    def as_asked(self) -> Self:
        """The point without the values that the theory's tuning has filled in."""
        level = None if self.level_tuned else self.level
        ridge = None if self.ridge_tuned else self.ridge
        return self.model_copy(update={"level": level, "ridge": ridge, "built_in": (), "note": ""})


SWEPT_KEYS = {name: key for name, key in declarations(Point).items() if isinstance(key, Swept)}
MODEL_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.MODEL)
CONDITION_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.CONDITION)
DATA_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.DATA)
METHOD_KEYS = {name: key for name, key in SWEPT_KEYS.items() if key.only_for_methods}
AXIS_FIELDS = ("level", *(name for name, key in SWEPT_KEYS.items() if key.is_axis))
# The fields that decide whether the theory covers a point.
THEORY_KEYS = (
    "input_dim",
    *(name for name, key in SWEPT_KEYS.items() if key.theory_has_limits or not key.theory_applies),
)
COPIES_KEYS = tuple(name for name, key in SWEPT_KEYS.items() if key.counts_copies)
# The fields in which points differ whose methods are not compared with each other. Each combination has its own charts.
FACET_FIELDS = ("panel", *MODEL_KEYS, *DATA_KEYS, *CONDITION_KEYS, "corruption")
# The fields that together tell any two points of a run apart.
SETTING_FIELDS = ("method", "level", *SWEPT_KEYS, "samples", "panel", "corruption")
# Points that differ in one of these were not measured on the same samples.
SAMPLE_FIELDS = ("samples", *(name for name, key in SWEPT_KEYS.items() if key.changes_samples))


def key_of(field: str) -> str:
    """Return the dotted key that sets a point's field, such as ``inputs.spread`` for ``spread``."""
    return (field in SWEPT_KEYS and SWEPT_KEYS[field].key) or field


def field_of(key: str) -> str:
    """Return the field of a point that a dotted key sets. A field's own name is returned as it is."""
    return next((name for name in SWEPT_KEYS if key_of(name) == key), key)


def default_value(field: str) -> Any:
    """Return the default of the key that sets a point's field."""
    return default_of(key_of(field))
