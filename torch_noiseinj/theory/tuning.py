"""The search for the strength and the ridge with the lowest predicted test error."""

import copy
import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import BSpline, make_interp_spline
from torch import nn

from torch_noiseinj._util.checks import Array, check_range
from torch_noiseinj._util.overrides import class_of
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.activations import ACTIVATIONS, Activation
from torch_noiseinj.augment import Augmentation, Chain, check_augmentation
from torch_noiseinj.augment.coverage import check_has_theory, parts_of
from torch_noiseinj.theory.moments import ScaledMoments, at_each_level, scaled_moments
from torch_noiseinj.theory.prediction import checked_setting, scalar_or_array, takes_shared_arguments
from torch_noiseinj.theory.search import Minimum, minimise
from torch_noiseinj.theory.setting import Setting
from torch_noiseinj.theory.variances import TOO_UNEQUAL

Maker = Callable[[float], Augmentation | None]  # a class or a function that makes an augmentation of a given strength
Notes = dict[str, np.ndarray]  # for each remark on an optimum, a mask of the points to which it applies

DEFAULT_COPIES = 20  # as in a run
ORDINARY_SAMPLES = 600  # as in the default run
# The optimum for infinitely many samples is kept unless, at the ordinary size, its test error is this share too high.
_TOLERATED_EXCESS = 0.0025
_ONLY_IN_THE_LIMIT = (
    "the optimum for infinitely many samples does not hold at ordinary sizes, so this is the one for "
    f"{ORDINARY_SAMPLES} samples; pass samples= for your own size"
)
_DOUBTFUL = f"the prediction is doubtful, since {TOO_UNEQUAL}"

_STD_RANGE = (1e-3, 100)  # that is searched, if the strength has no upper bound
_ODDS_RANGE = (1e-6, 999)  # the same for rate/(1 - rate), which gives rates from 0.000001 to 0.999
_GRID_STRENGTHS = 25
_SPLINE_KNOTS = 121
_NEARLY_ALL = 0.999  # a strength of this share of the largest one that is searched counts as the top of the range
# Two strengths are clearly different if they are further apart than this distance plus this share of the chosen one.
_DISTINCT_DISTANCE = 0.01
_DISTINCT_SHARE = 0.2


class _Search(NamedTuple):
    """How thoroughly the ridge and the strength are searched."""

    log_ridges: Array  # the grid on which the search for the ridge starts
    tie: float  # test errors this close count as equal
    halvings: int  # how often a grid's step is halved around a minimum
    parabolas: int = 0  # how many follow the halvings
    strengths: slice = slice(None)  # the part of ``_strength_grid`` on which the search for the strength starts
    starts: int = 2  # how many local minima in the strength are refined
    batch_size: int = 32  # points that are searched together; more would not fit in the processor's cache


# Each logistic prediction solves its own fixed point, which is slow, so that search is coarser.
_SEARCHES = {
    "squared": _Search(np.log(np.geomspace(1e-11, 1e8, 20)), tie=1e-7, halvings=11),
    "logistic": _Search(np.log(np.geomspace(1e-4, 1e3, 8)), tie=5e-5, halvings=4, strengths=slice(9, 22, 2), starts=1),
}
# For the many points of a map. Its errors differ from those of the search above by less than a tie. Its batches run in
# threads, which would mostly wait for Python's lock if they were smaller.
_QUICK_SEARCH = _Search(np.log(np.geomspace(1e-11, 1e8, 11)), tie=3e-6, halvings=2, parabolas=4, batch_size=160)
_QUICK_FROM = 200  # points


@dataclass(frozen=True)
class Tuned:
    """The best strength (``level``) and ridge that ``tune`` found, and their predicted errors.

    The fields are single values, or arrays of the arguments' broadcast shape. ``at_boundary`` says that a tuned value
    lies at an end of its range. ``unique`` is false where clearly different settings are just as good, and then the
    weakest of them is returned. ``note`` says both in words. ``copies`` and ``samples`` say for how many of each the
    setting was tuned.
    """

    level: Any
    ridge: Any
    test_error: Any
    train_error: Any
    at_boundary: Any
    unique: Any
    note: Any
    copies: Any = None  # these two are None in a pickle from before they were recorded
    samples: Any = None


def _level_bound(make: Any) -> float:
    """Return the number that the strengths must stay below, where ``make`` makes an augmentation of a strength.

    A class declares that bound. A function is tried at the strength 2: if it refuses that, its strength is a rate.
    """
    if issubclass(class_of(make), Augmentation):
        return make.level_bound
    try:
        make(2.0)
    except ValueError:
        return 1.0
    return math.inf


def _strength_grid(bound: float) -> Array:
    """Return the evenly spaced positions at which strengths are tried: logarithms of a std, or log-odds of a rate."""
    lowest, highest = _STD_RANGE if bound == math.inf else _ODDS_RANGE
    return np.log(np.geomspace(lowest, highest, _GRID_STRENGTHS))


def _strength_at(bound: float, position: Array) -> Array:
    """Turn a position in the search into a strength: exp(position) for a std, and sigmoid(position) for a rate."""
    return 1 / (np.exp(-position) + 1 / bound)


def _position_of(bound: float, strength: Array) -> Array:
    """Turn a strength above 0 into its position in the search. This is the inverse of ``_strength_at``."""
    return -np.log(1 / strength - 1 / bound)


def _moments_at(activation: Activation, is_linear: bool, make: Maker, levels: Any) -> ScaledMoments:
    """Return the moments of a copy at each of the ``levels``. ``make`` is called with one strength at a time."""

    def moments_at(level: float) -> ScaledMoments:
        mu = scaled_moments(activation, make(level), is_linear)
        if np.ndim(mu.mu0):
            raise ValueError(
                "the function given as method must make one augmentation of each strength, but some part of it has "
                "an array of strengths. Call tune once for each of those"
            )
        return mu

    return at_each_level(moments_at, levels)


@functools.lru_cache(maxsize=64)
def _moments_spline(activation: Activation, is_linear: bool, make: Maker) -> BSpline:
    """Return a spline that interpolates the moments, as a function of the position on ``_strength_grid``.

    It saves an integration for each strength that the search tries. Except in the quick search, the errors of the
    winner use the exact moments.
    """
    bound = _level_bound(make)
    grid = _strength_grid(bound)
    positions = np.linspace(grid[0], grid[-1], _SPLINE_KNOTS)
    exact_moments = _moments_at(activation, is_linear, make, _strength_at(bound, positions))
    return make_interp_spline(positions, np.transpose(exact_moments), k=5)


def _interpolated_moments(setting: Setting, make: Maker, position: Array) -> ScaledMoments:
    """Return the moments of a copy at positions on ``_strength_grid``, from their spline."""
    spline = _moments_spline(setting.activation, setting.is_linear, make)
    mu = ScaledMoments(*np.moveaxis(spline(position), -1, 0))
    # A spline can overshoot, but variances and shares must stay within their ranges.
    return mu._replace(mu2_sq=mu.mu2_sq.clip(0), mu3_sq=mu.mu3_sq.clip(0), scaled_share=mu.scaled_share.clip(0, 1))


def _with_candidate_axis(setting: Setting) -> Setting:
    """Prepare a setting for a search: give its arrays a last axis for the candidates, and integrate with few nodes."""
    return replace(setting, few_nodes=True).map_arrays(lambda array: np.asarray(array)[..., None])


def _search_log_ridge(setting: Setting, search: _Search) -> Minimum:
    """Minimise the predicted test error of each point over the logarithm of the ridge."""
    setting = _with_candidate_axis(setting)

    def error_at(log_ridge: Array) -> Array:
        return setting.test_error(ridge=np.exp(log_ridge))

    return minimise(error_at, search.log_ridges, search.halvings, parabolas=search.parabolas)


def error_at_best_ridge(setting: Setting) -> float:
    """Return the lowest predicted test error over all ridges. ``setting`` must be a single point."""
    return float(_search_log_ridge(setting, _SEARCHES[setting.loss]).value)


def _best_strength(setting: Setting, make: Maker, tunes_ridge: bool, search: _Search) -> tuple[Array, Array, Notes]:
    """Find, for each point, the strength with the lowest predicted test error. ``make`` makes its augmentation.

    With ``tunes_ridge``, each strength is judged at its best ridge. The search runs over positions, which are
    logarithms of a std or log-odds of a rate. If 0 or strengths on the grid tie with the optimum, the weakest of them
    wins. Return the strengths, a mask of the points where no clearly different strength ties, and notes on strengths at
    an end of the range.
    """
    bound = _level_bound(make)
    grid = _strength_grid(bound)[search.strengths]
    setting = _with_candidate_axis(setting)

    def error_of(candidates: Setting) -> Array:
        return _search_log_ridge(candidates, search).value if tunes_ridge else candidates.test_error()

    def error_at(position: Array) -> Array:
        return error_of(replace(setting, mu=_interpolated_moments(setting, make, position)))

    best = minimise(error_at, grid, search.halvings, search.starts, search.parabolas)

    # Compare the optimum with the strength 0 and with those on the grid, which lie along a last axis.
    candidates = np.append(0, _strength_at(bound, grid))
    weakest = make(0.0)
    candidate_errors = np.concatenate([error_of(setting.with_augmentation(weakest)), best.grid_values], -1)
    is_tied = candidate_errors <= best.value[..., None] + search.tie
    weakest_tied = candidates[is_tied.argmax(-1)]
    strength = np.where(is_tied.any(-1), weakest_tied, _strength_at(bound, best.position))

    is_distinct = np.abs(candidates - strength[..., None]) > _DISTINCT_DISTANCE + _DISTINCT_SHARE * strength[..., None]
    at_zero = "no strength beats plain ridge" if check_augmentation(weakest) is None else "the best strength is 0"
    is_at_top = strength >= _NEARLY_ALL * candidates[-1]
    notes = {at_zero: strength == 0, "the strength is at the top of its range": is_at_top}
    return strength, ~(is_tied & is_distinct).any(-1), notes


def _best_ridge(setting: Setting) -> tuple[Array, Array, Notes]:
    """Find, for each point, the ridge with the lowest predicted test error.

    If the smallest ridge ties with the optimum, the smallest wins. If the largest ties, the error has a plateau, and
    the first ridge of the grid on that plateau wins. Return the ridges, a mask of the points where the ridge makes any
    difference, and for each of the two cases a note with the mask of its points.
    """
    search = _SEARCHES[setting.loss]
    best = _search_log_ridge(setting, search)
    smallest_ridge = 0.0 if setting.loss == "squared" else float(np.exp(search.log_ridges[0]).round(12))
    is_tied = best.grid_values <= best.value[:, None] + search.tie
    is_at_bottom = setting.test_error(ridge=smallest_ridge, few_nodes=True) <= best.value + search.tie
    is_at_top = ~is_at_bottom & is_tied[:, -1]
    first_tied_ridge = np.exp(search.log_ridges[is_tied.argmax(-1)])
    ridge = np.select([is_at_bottom, is_at_top], [smallest_ridge, first_tied_ridge], np.exp(best.position))

    is_flat = np.ptp(best.grid_values, axis=-1) <= search.tie
    at_bottom = "the ridge is at the bottom of its range" if smallest_ridge else "the best ridge is 0"
    notes = {at_bottom: is_at_bottom, "the error falls as the ridge grows without bound": is_at_top}
    return ridge, ~is_flat, notes


def _moments_of_winner(setting: Setting, make: Maker, strength: Array, search: _Search) -> ScaledMoments:
    """Return the moments of a copy at each point's best ``strength``: exact ones, or interpolated in a quick search."""
    if search is not _QUICK_SEARCH:
        return _moments_at(setting.activation, setting.is_linear, make, strength)
    is_zero = strength == 0  # the spline does not reach 0, so any other strength stands in for it there
    position = _position_of(_level_bound(make), np.where(is_zero, 0.5, strength))
    at_zero = _moments_at(setting.activation, setting.is_linear, make, 0.0)
    pairs = zip(at_zero, _interpolated_moments(setting, make, position), strict=True)
    return ScaledMoments(*(np.where(is_zero, if_zero, interpolated) for if_zero, interpolated in pairs))


def _tune_batch(setting: Setting, make: Maker | None, tunes_ridge: bool, search: _Search) -> tuple[Tuned, Setting]:
    """Tune a flat batch of points: the strength for ``make`` unless that is ``None``, and the ridge if ``tunes_ridge``.

    Return the result, and the setting with the best values in it. A strength that is not tuned is reported as 0.
    """
    points = len(setting.copies)
    notes: Notes = {}
    level, is_unique = np.zeros(points), np.ones(points, dtype=bool)
    if make is not None:
        level, is_unique, notes = _best_strength(setting, make, tunes_ridge, search)
        setting = replace(setting, mu=_moments_of_winner(setting, make, level, search))
    if tunes_ridge:
        ridge, ridge_matters, ridge_notes = _best_ridge(setting)
        setting = replace(setting, ridge=ridge)
        is_unique &= ridge_matters
        notes |= ridge_notes
    # ``notes`` maps each remark to the mask of its points. So far, all remarks are about the end of a range.
    at_boundary = np.any(list(notes.values()), axis=0)
    notes["the optimum is not unique: other settings are just as good"] = ~is_unique
    notes[_DOUBTFUL] = setting.has_too_unequal_variances()
    texts = ["; ".join(text for text, applies in notes.items() if applies[point]) for point in range(points)]
    errors = setting.errors()
    tuned = Tuned(
        level=level,
        ridge=setting.ridge,
        test_error=errors.test,
        train_error=errors.train,
        at_boundary=at_boundary,
        unique=is_unique,
        note=np.array(texts, dtype=str),
        copies=setting.copies,
        samples=setting.samples,
    )
    return tuned, setting


def _tune_for_ordinary_sizes(setting: Setting, make: Maker | None, tunes_ridge: bool, search: _Search) -> Tuned:
    """Tune for infinitely many samples, but where that optimum is clearly worse at 600 samples, take the one for 600.

    With infinitely many samples, the output's offset is fitted exactly however heavy the regularisation is. So the
    optimum there can be so heavy that a model of an ordinary size learns little but that offset. In both cases, the
    errors that are returned are those for infinitely many samples.
    """
    ordinary_size = np.full_like(setting.samples, ORDINARY_SAMPLES)
    for_limit, best_for_limit = _tune_batch(setting, make, tunes_ridge, search)
    error_at_ordinary_size = best_for_limit.test_error(samples=ordinary_size)
    if (error_at_ordinary_size <= (1 + _TOLERATED_EXCESS) * for_limit.test_error).all():
        return for_limit

    for_ordinary, best_for_ordinary = _tune_batch(replace(setting, samples=ordinary_size), make, tunes_ridge, search)
    limit_fails = error_at_ordinary_size > (1 + _TOLERATED_EXCESS) * for_ordinary.test_error

    # The points at which the limit's optimum fails get every field from the ``fallback``.
    errors = replace(best_for_ordinary, samples=setting.samples).errors()
    notes = [f"{_ONLY_IN_THE_LIMIT}; {note}" if note else _ONLY_IN_THE_LIMIT for note in for_ordinary.note]
    fallback = replace(for_ordinary, train_error=errors.train, test_error=errors.test, note=np.array(notes))
    chosen = {name: np.where(limit_fails, getattr(fallback, name), kept) for name, kept in vars(for_limit).items()}
    return Tuned(**chosen)


def _tune_grid(setting: Setting, make: Maker | None, tunes_ridge: bool, size_is_known: bool) -> Tuned:
    """Tune all points of a setting, batch by batch, and return results of the setting's shape.

    Unless ``size_is_known``, the optimum for infinitely many samples is checked at an ordinary size too.
    """
    shape = setting.shape
    is_quick = setting.loss == "squared" and math.prod(shape) >= _QUICK_FROM
    search = _QUICK_SEARCH if is_quick else _SEARCHES[setting.loss]

    def tune_one(batch: Setting) -> Tuned:
        if size_is_known:
            return _tune_batch(batch, make, tunes_ridge, search)[0]
        return _tune_for_ordinary_sizes(batch, make, tunes_ridge, search)

    batches = setting.flat_batches(search.batch_size)
    in_threads = is_quick and setting.activation in ACTIVATIONS.values()  # a user's function may not be safe in them
    results = in_parallel(tune_one, batches) if in_threads else list(map(tune_one, batches))
    joined = {name: np.concatenate([getattr(result, name) for result in results]) for name in vars(results[0])}
    return Tuned(**{name: scalar_or_array(values.reshape(shape)) for name, values in joined.items()})


def _with_held_strength(setting: Setting, method: Maker | Augmentation | None, level: Any) -> tuple[Setting, Any]:
    """Return the setting for training with a ``method`` whose strength is not tuned, and that strength.

    ``method`` is ``None`` for plain ridge, a class or function that makes an augmentation of the strength ``level``, or
    an augmentation. An augmentation keeps its own strength unless ``level`` is given. The strength that is returned for
    a chain is that of its first part.
    """
    if method is None:  # without an augmentation, all copies of a sample are the same
        return replace(setting, copies=np.ones_like(setting.copies)), 0.0
    if not isinstance(method, Augmentation):
        level = check_range(getattr(method, "level_name", "level"), level, below=_level_bound(method))
        if level.any():
            setting.check_can_average()
        return replace(setting, mu=_moments_at(setting.activation, setting.is_linear, method, level)), level
    if level is not None:
        # A subclass of Chain may have a strength of its own, which it then gives another name.
        if isinstance(method, Chain) and method.level_name == Chain.level_name:
            raise ValueError("a Chain has no strength of its own. Leave out level, and give its parts their strengths")
        method = copy.deepcopy(method)  # its class may need other arguments than the strength
        method.level = level
    return setting.with_augmentation(method), parts_of(method)[0].level


def _check_method(method: Any) -> None:
    """Raise ``ValueError`` unless ``method`` is something that ``tune`` can use, and that the theory covers."""
    if method is None or issubclass(class_of(method), Augmentation):
        check_has_theory(method)
    elif isinstance(method, type | nn.Module) or not callable(method) or not isinstance(method, Hashable):
        raise ValueError(
            "method must be an augmentation class, such as GaussianNoise, an augmentation, a hashable function from a "
            f"strength to an augmentation, or None; got {method!r}"
        )


@takes_shared_arguments()
def tune(
    method: Maker | Augmentation | None,
    *,
    level: Any = None,
    ridge: Any = None,
    copies: Any = DEFAULT_COPIES,
    samples: Any = None,
    **shared: Any,
) -> Tuned:
    """Minimise the predicted test error over a method's strength and the ridge.

    ``method`` is an augmentation class, or ``None`` for plain ridge. It may also be a hashable function from a strength
    to an augmentation, such as ``functools.partial(NoiseDropout, rate=0.2)``. That strength is searched like a ``std``,
    or like a rate if the function refuses 2 with a ``ValueError``.

    To hold the strength fixed, give ``level``, or an instance as ``method``; a ``Chain`` reports its first strength.
    To hold the ridge fixed, give ``ridge``. The other arguments are those of ``predict``, and the numbers broadcast.
    ``copies`` is 20 by default as in a run, and not 1 as in ``predict``.

    The search covers ridges from 0 to 1e8, ``std`` up to 100 and rates up to 0.999. For the logistic loss it is
    coarser, and covers ridges from 1e-4 to 1e3, ``std`` up to 24 and rates up to 0.987. For 200 points or more under
    the squared loss it is quicker, and treats errors within 3e-6 as equal, instead of 1e-7.

    Give ``samples``, the size of your training set, if you know it. Without it, the errors are those for infinitely
    many samples, and the setting is one that is also good at 600 samples. ``samples=math.inf`` gives the optimum for
    infinitely many, however heavily that regularises.
    """
    _check_method(method)
    is_held = method is None or level is not None or isinstance(method, Augmentation)
    if method is None and level is not None:
        raise ValueError(
            "method=None is plain ridge, which has no level. Leave out level, or give an augmentation class"
        )
    if ridge is not None and is_held:
        raise ValueError(
            "nothing is left to tune, because both the strength and the ridge are fixed. Leave one of them out, or "
            "call predict for the errors of this setting"
        )
    size_is_known = samples is not None
    setting = checked_setting(copies=copies, samples=samples if size_is_known else math.inf, **shared)
    if method is None or is_held:
        setting, level = _with_held_strength(setting, method, level)
        setting = replace(setting, ridge=np.zeros(np.shape(level)))  # so that each strength is a point, even at 0
        tuned = _tune_grid(setting, None, tunes_ridge=True, size_is_known=size_is_known)
        return replace(tuned, level=scalar_or_array(np.full(setting.shape, level, dtype=np.float64)))
    setting.check_can_average()
    if ridge is not None:
        setting = replace(setting, ridge=check_range("ridge", ridge))
    return _tune_grid(setting, method, tunes_ridge=ridge is None, size_is_known=size_is_known)
