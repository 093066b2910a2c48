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
from torch_noiseinj.fit.selection.folds import Folds
from torch_noiseinj.fit.selection.ridge_scale import typical_variance
from torch_noiseinj.fit.sizes import FOLDS
from torch_noiseinj.metrics import Task, class_index
from torch_noiseinj.samples.partitions import Units

_RIDGES = np.geomspace(1e-6, 100, 17)  # which the linear model tries, as multiples of the inputs' variance
_THREADS_FROM = 10**5  # input values; on fewer, boosting is faster on one thread
_SMALL_BOOSTING = threading.Lock()
_LEAST_PROBABILITY = 1e-15  # keeps the logits finite


class BaselineData(NamedTuple):
    """The training samples on which a baseline is fitted, and the test inputs that it predicts."""

    x: Array
    y: Array  # (samples, outputs), with classes as ±1
    weights: Array  # the sample weights, with the mean 1
    x_test: Array
    task: Task
    seed: int
    units: Units | None = None  # the groups, times or repeats of the training samples


def _constant(data: BaselineData) -> Array:
    """Predict the weighted mean of the training targets for every test sample. That picks the most common class."""
    return np.tile(np.average(data.y, 0, data.weights), (len(data.x_test), 1))


def _linear(data: BaselineData) -> Array:
    """Predict the test samples by ridge regression on the inputs, with a cross-validated ridge."""
    from sklearn.linear_model import RidgeCV  # slow to import

    settings = {}
    if (units := data.units) is not None:  # leaving out single rows would leak, so use folds that keep units whole
        folds = Folds.of(units, min(FOLDS, units.size - units.timed), data.seed)
        splits = [(np.concatenate([folds.parts[part] for part in folds.seen(i)]), folds.parts[i]) for i in folds.scored]
        settings = {"cv": splits, "scoring": "neg_mean_squared_error"}
    alphas = len(data.x) * typical_variance(torch.from_numpy(data.x)) * _RIDGES
    model = RidgeCV(alphas, **settings).fit(data.x, data.y, data.weights)
    return model.predict(data.x_test).reshape(len(data.x_test), -1)


@contextlib.contextmanager
def _boosting_threads(input_values: int) -> Iterator[None]:
    """Set the threads for gradient boosting: a large fit gets all of torch's, and small fits run singly on one thread.

    Small fits take turns, since two threads cannot safely change the limit at once. They run mostly in Python, so
    they would gain nothing from running side by side.
    """
    is_small = input_values < _THREADS_FROM
    with _SMALL_BOOSTING if is_small else contextlib.nullcontext():
        check_wanted()
        with threadpool_limits(1 if is_small else torch.get_num_threads(), "openmp"):
            yield


def _boosting(data: BaselineData) -> Array:
    """Predict the test samples by gradient-boosted trees. For classes, an output is 2·probability - 1."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor  # slow to import

    # Early stopping would split the classes, which fails where one has a single sample.
    settings = {"early_stopping": False, "random_state": data.seed % 2**32}
    x, y, x_test = data.x, data.y, data.x_test
    sample_weight = None if (data.weights == 1).all() else data.weights
    if data.task == "regression":
        with _boosting_threads(x.size):
            models = [HistGradientBoostingRegressor(**settings).fit(x, column, sample_weight) for column in y.T]
            return np.stack([model.predict(x_test) for model in models], 1)
    labels = class_index(torch.from_numpy(y)).numpy()
    if len(set(labels)) == 1:
        return _constant(data)
    probabilities = np.zeros((len(x_test), max(y.shape[1], 2)))
    with _boosting_threads(x.size):
        model = HistGradientBoostingClassifier(**settings).fit(x, labels, sample_weight)
        probabilities[:, model.classes_] = model.predict_proba(x_test)
    return 2 * probabilities[:, -y.shape[1] :] - 1  # two classes have one output, which is for the second


# Each gives its outputs on the test part, like those of a readout.
BASELINES: dict[str, Callable[[BaselineData], Array]] = dict(
    zip(BASELINE_NAMES, (_constant, _linear, _boosting), strict=True)
)


def logits_of(name: str, outputs: torch.Tensor) -> torch.Tensor | None:
    """Convert the class outputs of the baseline ``name``, which are 2·probability - 1, to logits.

    Return ``None`` for the linear baseline, whose least-squares outputs are not probabilities.
    """
    if name == "linear":
        return None
    probabilities = ((outputs + 1) / 2).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return probabilities.logit() if outputs.shape[1] == 1 else probabilities.log()
