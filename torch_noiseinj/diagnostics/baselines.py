"""Outside models on a trial's own split, so that a winner among poor models is seen for what it is."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.config.quantities import BASELINE_NAMES
from torch_noiseinj.fit.folds import FOLDS, Folds
from torch_noiseinj.fit.ridge_scale import typical_variance
from torch_noiseinj.metrics import Task, class_index
from torch_noiseinj.samples.partitions import Units

_RIDGES = np.geomspace(1e-6, 100, 17)
_THREADS_FROM = 10**5  # cells; on fewer, boosting is faster on one thread
_SMALL_BOOSTING = threading.Lock()


class Problem(NamedTuple):
    x: Array
    y: Array  # (samples, outputs), with classes as ±1
    weights: Array  # of mean 1
    x_test: Array
    task: Task
    seed: int
    units: Units | None = None


def _constant(problem: Problem) -> Array:
    """The mean, and so the most common class."""
    return np.tile(np.average(problem.y, 0, problem.weights), (len(problem.x_test), 1))


def _linear(problem: Problem) -> Array:
    from sklearn.linear_model import RidgeCV  # slow to import

    settings, unit = {}, typical_variance(torch.from_numpy(problem.x))
    if (units := problem.units) is not None:
        folds = Folds.of(units, min(FOLDS, units.size - units.timed), problem.seed)
        pairs = [(np.concatenate([folds.parts[part] for part in folds.seen(i)]), folds.parts[i]) for i in folds.scored]
        settings = {"cv": pairs, "scoring": "neg_mean_squared_error"}
    model = RidgeCV(len(problem.x) * unit * _RIDGES, **settings).fit(problem.x, problem.y, problem.weights)
    return model.predict(problem.x_test).reshape(len(problem.x_test), -1)


@contextlib.contextmanager
def _boosting_threads(cells: int) -> Iterator[None]:
    """Small fits run mostly in Python, and two at once lose time in passing the interpreter back and forth."""
    is_small = cells < _THREADS_FROM
    with _SMALL_BOOSTING if is_small else contextlib.nullcontext():
        check_wanted()
        with threadpool_limits(1 if is_small else torch.get_num_threads(), "openmp"):
            yield


def _boosting(problem: Problem) -> Array:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor  # slow to import

    # Early stopping would split the classes, which fails where one has a single sample.
    settings = {"early_stopping": False, "random_state": problem.seed % 2**32}
    x, y, weights, x_test = problem[:4]
    given = None if (weights == 1).all() else weights
    if problem.task == "regression":
        models = (HistGradientBoostingRegressor(**settings).fit(x, column, given) for column in y.T)
        with _boosting_threads(x.size):
            return np.stack([model.predict(x_test) for model in models], 1)
    labels = class_index(torch.from_numpy(y)).numpy()
    if len(set(labels)) == 1:
        return _constant(problem)
    chances = np.zeros((len(x_test), max(y.shape[1], 2)))
    with _boosting_threads(x.size):
        model = HistGradientBoostingClassifier(**settings).fit(x, labels, given)
        chances[:, model.classes_] = model.predict_proba(x_test)
    return 2 * chances[:, -y.shape[1] :] - 1


# Each gives its outputs on the test part, like those of a readout.
BASELINES: dict[str, Callable[[Problem], Array]] = dict(
    zip(BASELINE_NAMES, (_constant, _linear, _boosting), strict=True)
)


def logits_of(name: str, outputs: torch.Tensor) -> torch.Tensor | None:
    """For classes. The outputs of least squares are no probabilities."""
    if name == "linear":
        return None
    chances = ((outputs + 1) / 2).clamp(1e-15, 1 - 1e-15)
    return chances.logit() if outputs.shape[1] == 1 else chances.log()
