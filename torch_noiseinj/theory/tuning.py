"""The strength and the ridge with the lowest predicted test error."""

import copy
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import BSpline, make_interp_spline

from torch_noiseinj._util.checks import Array, check_range
from torch_noiseinj.activations import Activation, Function
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import check_has_law
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.prediction import Setting, unwrap
from torch_noiseinj.theory.search import minimise

_CELLS = 32  # problems searched together; more would leave the processor's cache
DEFAULT_COPIES = 20  # as in a run
ORDINARY_SAMPLES = 600  # as in the default run
_LARGEST_LOSS = 0.0025  # the share of its test error that the limit's optimum may lose at that size
_ONLY_IN_THE_LIMIT = (
    "the optimum for infinitely many samples does not hold at ordinary sizes, so this is the one for "
    f"{ORDINARY_SAMPLES}; pass samples= for your own size"
)


class _Search(NamedTuple):
    log_ridges: Array
    levels: slice  # of the axis
    halvings: int
    starts: int
    tie: float  # test errors this close count as equal


# Each logistic prediction is a fixed point of its own, so that search is short.
_SEARCHES = {
    "squared": _Search(np.log(np.geomspace(1e-11, 1e8, 20)), slice(None), 11, 2, 1e-7),
    "logistic": _Search(np.log(np.geomspace(1e-4, 1e3, 8)), slice(9, 22, 2), 4, 1, 5e-5),
}


@dataclass(frozen=True)
class Tuned:
    """Numbers, or arrays of the arguments' broadcast shape.

    ``at_boundary`` says that a tuned value lies at an end of its range. ``unique`` is false where clearly
    different settings are just as good; the weakest is returned. ``note`` says both in words. ``copies`` and
    ``samples`` say for how many of each the setting was tuned.
    """

    level: Any
    ridge: Any
    test_error: Any
    train_error: Any
    at_boundary: Any
    unique: Any
    note: Any
    copies: Any
    samples: Any


def _axis(kind: type[Augmentation]) -> Array:
    """The search grid: log(std) from 0.001 to 100, or the log-odds of a rate from 0.000001 to 0.999."""
    ends = (1e-3, 100) if kind.level_bound == math.inf else (1e-6, 999)
    return np.log(np.geomspace(*ends, 25))


def _level_at(kind: type[Augmentation], position: Array) -> Array:
    return 1 / (np.exp(-position) + 1 / kind.level_bound)


@functools.lru_cache(maxsize=64)
def _spline(activation: Activation, kind: type[Augmentation]) -> BSpline:
    """The moments along the axis. The search reads them here; the result is evaluated exactly."""
    axis = _axis(kind)
    positions = np.linspace(axis[0], axis[-1], 121)
    return make_interp_spline(positions, np.transpose(moments(activation, kind(_level_at(kind, positions)))), k=5)


def _deeper(setting: Setting) -> Setting:
    """The same problems with one more axis, along which candidates can vary."""
    arrays = {name: getattr(setting, name)[..., None] for name in ("copies", "alpha", "eta", "test_std", "samples")}
    return replace(setting, rough=True, **arrays)


def _best_ridge(setting: Setting, mu: Moments) -> tuple[Array, Array, Array]:
    deep, mu = _deeper(setting), Moments(*(np.asarray(column)[..., None] for column in mu))
    search = _SEARCHES[setting.loss]
    position, least, profile = minimise(lambda x: deep.errors(mu, np.exp(x))[1], search.log_ridges, search.halvings)
    return np.exp(position), least, profile


def best_plain_error(setting: Setting) -> float:
    """The test error of plain ridge at its best ridge, for a single problem."""
    return float(_best_ridge(setting, moments(setting.activation))[1])


def _best_level(setting: Setting, kind: type[Augmentation], ridge: Array | None) -> tuple[Array, Array]:
    """The best levels, and whether each is unique."""
    search = _SEARCHES[setting.loss]
    deep, axis = _deeper(setting), _axis(kind)[search.levels]
    spline = _spline(setting.activation, kind)  # type: ignore[arg-type]  # mypy doubts that a class is hashable

    def error(mu: Moments) -> Array:
        return _best_ridge(deep, mu)[1] if ridge is None else deep.errors(mu, ridge[..., None])[1]

    def along_axis(position: Array) -> Array:
        mu0, mu1_shared, mu1_copy, *variances = np.moveaxis(spline(position), -1, 0)
        return error(Moments(mu0, mu1_shared, mu1_copy, *np.maximum(variances, 0)))

    position, least, profile = minimise(along_axis, axis, search.halvings, search.starts)
    plain = error(moments(setting.activation))
    levels, found = np.append(0, _level_at(kind, axis)), _level_at(kind, position)
    tied = np.concatenate([plain, profile], -1) <= least[..., None] + search.tie
    level = np.where(tied.any(-1), levels[tied.argmax(-1)], found)
    distant = np.abs(levels - level[..., None]) > 0.01 + 0.2 * level[..., None]
    return level, ~(tied & distant).any(-1)


def _at_level(method: type[Augmentation] | Augmentation, level: Any) -> Augmentation:
    if isinstance(method, type):
        return method(level)
    twin = copy.copy(method)  # its class may take other arguments than the level
    twin.level = level
    return twin


def _tune_cells(
    setting: Setting, method: type[Augmentation] | Augmentation | None, level: Array | None, ridge: Array | None
) -> Tuned:
    """For flat arrays of problems."""
    unique, flags = np.ones(len(setting.eta), dtype=bool), {}
    search = _SEARCHES[setting.loss]
    if isinstance(method, type) and level is None:
        level, unique = _best_level(setting, method, ridge)
        flags["no strength beats plain ridge"] = level == 0
        flags["the strength is at the top of its range"] = level >= 0.999 * _level_at(
            method, _axis(method)[search.levels][-1]
        )
    mu = moments(setting.activation, None if method is None else _at_level(method, level))
    if ridge is None:
        ridge, least, profile = _best_ridge(setting, mu)
        lowest = 0.0 if setting.loss == "squared" else float(np.exp(search.log_ridges[0]).round(12))
        bottom = replace(setting, rough=True).errors(mu, lowest)[1] <= least + search.tie
        top = ~bottom & (profile[:, -1] <= least + search.tie)
        plateau = np.exp(search.log_ridges[(profile <= least[:, None] + search.tie).argmax(-1)])
        ridge = np.select([bottom, top], [lowest, plateau], ridge)
        unique &= ~(np.ptp(profile, axis=-1) <= search.tie)
        flags["the ridge is at the bottom of its range" if lowest else "the best ridge is 0"] = bottom
        flags["the error falls as the ridge grows without bound"] = top
    boundary = np.any(list(flags.values()), axis=0)
    flags["the optimum is not unique: other settings are just as good"] = ~unique
    notes = ["; ".join(text for text, mask in flags.items() if mask[cell]) for cell in range(len(unique))]
    train, test = setting.errors(mu, ridge)
    level = np.zeros_like(test) if level is None else level
    copies = np.ones_like(test) if method is None else setting.copies
    return Tuned(level, ridge, test, train, boundary, unique, np.array(notes), copies, setting.samples)


def _tune_for_ordinary_sizes(
    setting: Setting, method: type[Augmentation] | Augmentation | None, level: Array | None, ridge: Array | None
) -> Tuned:
    """The optimum in the limit of the ``setting``, unless it is clearly worse than another at an ordinary size.

    In the limit, the output's offset is fitted exactly however heavy the regularisation. So the optimum there can be so
    heavy that a model of a usual size learns little but that offset.
    """
    in_limit = _tune_cells(setting, method, level, ridge)
    ordinary = replace(setting, samples=np.full_like(setting.samples, ORDINARY_SAMPLES))

    def errors(size: Setting, tuned: Tuned) -> tuple[Array, Array]:
        augmentation = None if method is None else _at_level(method, tuned.level)
        return size.errors(moments(setting.activation, augmentation), tuned.ridge)

    at_ordinary_size = errors(ordinary, in_limit)[1]
    if (at_ordinary_size <= (1 + _LARGEST_LOSS) * in_limit.test_error).all():
        return in_limit
    other = _tune_cells(ordinary, method, level, ridge)
    fails = at_ordinary_size > (1 + _LARGEST_LOSS) * other.test_error
    train, test = errors(setting, other)
    notes = ["; ".join(filter(None, [_ONLY_IN_THE_LIMIT, note])) for note in other.note]
    other = replace(other, train_error=train, test_error=test, note=np.array(notes))
    return Tuned(*(np.where(fails, *pair) for pair in zip(vars(other).values(), vars(in_limit).values(), strict=True)))


def tune(
    method: type[Augmentation] | Augmentation | None,
    *,
    activation: str | Function,
    teacher: Teacher,
    samples_per_dim: Any,
    features_per_sample: Any,
    copies: Any = DEFAULT_COPIES,
    level: Any = None,
    ridge: Any = None,
    spectrum: Any = None,
    test_std: Any = 0.0,
    loss: str = "squared",
    samples: Any = None,
) -> Tuned:
    """Minimise the predicted test error over a method's strength and the ridge.

    ``method`` is an augmentation class, or ``None`` for plain ridge. Giving ``level`` (or an instance as
    ``method``) or ``ridge`` holds that one fixed. The other arguments are those of ``predict``, and the
    numbers broadcast. The search covers ridges from 0 to 1e8, ``std`` up to 100 and rates up to 0.999; for
    the logistic loss, more coarsely, ridges from 1e-4 to 1e3, ``std`` up to 24 and rates up to 0.987.

    ``copies`` is that of a run by default, and not 1 as in ``predict``. Give ``samples``, the size of your training
    set, if you know it. Without it, the errors are those of the paper's limit, and the setting is one that also holds
    at 600 samples. ``samples=math.inf`` gives the optimum of the limit, however heavy it is.
    """
    if isinstance(method, Augmentation) and level is None:
        level = method.level
    elif not (method is None or (isinstance(method, type) and issubclass(method, Augmentation))):
        raise ValueError(f"method must be an augmentation class, such as GaussianNoise, or None; got {method!r}")
    check_has_law(method, "the theory")
    if method is None and level is not None:
        raise ValueError("plain ridge has no level")
    if ridge is not None and (method is None or level is not None):
        raise ValueError("nothing is left to tune with both the strength and the ridge fixed; use predict")
    search, samples = (_tune_for_ordinary_sizes, math.inf) if samples is None else (_tune_cells, samples)
    setting = Setting.checked(
        activation, teacher, copies, samples_per_dim, features_per_sample, spectrum, test_std, loss, samples
    )
    columns = np.broadcast_arrays(
        setting.copies,
        setting.alpha,
        setting.eta,
        setting.test_std,
        setting.samples,
        0.0 if method is None or level is None else _at_level(method, level).level,
        0.0 if ridge is None else check_range("ridge", ridge),
    )
    table, parts = np.reshape(columns, (7, -1)), []
    if not table.size:
        kinds = float, float, float, float, bool, bool, str, float, float
        return Tuned(*(np.empty(columns[0].shape, kind) for kind in kinds))
    for start in range(0, table.shape[1], _CELLS):
        ell, alpha, eta, stds, counts, levels, ridges = table[:, start : start + _CELLS]
        cells = replace(setting, copies=ell, alpha=alpha, eta=eta, test_std=stds, samples=counts)
        tuned = search(cells, method, None if level is None else levels, None if ridge is None else ridges)
        parts.append(vars(tuned).values())
    return Tuned(*(unwrap(np.concatenate(field).reshape(columns[0].shape)) for field in zip(*parts, strict=True)))
