"""Outside models on a trial's own split, so that a winner among poor models is seen for what it is."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.config.quantities import BASELINE_NAMES, CONSTANT
from torch_noiseinj.fit.selection.folds import Folds
from torch_noiseinj.fit.selection.ridge_scale import typical_variance
from torch_noiseinj.metrics import Task, class_index
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.streamed import Rows

_RIDGES = np.geomspace(1e-6, 100, 17)  # which the linear model tries, as multiples of the inputs' variance
_SPARSE_RIDGES = np.geomspace(1e-5, 1, 6)  # for bags of words, whose entries are 0 and 1, or standardised
_SPARSE_TOLERANCE = 1e-3  # of the conjugate gradients that solve for bags of words
_THREADS_FROM = 10**5  # input values; on fewer, boosting is faster on one thread
_BOOSTED_TRIALS = 3
_SMALL_BOOSTING = threading.Lock()
_LEAST_EMBEDDING = 128  # columns
_MOST_FOR_DISCRIMINANT = 4096  # columns, over which it inverts a square matrix
_LEAST_PROBABILITY = 1e-15  # keeps the logits finite


class BaselineData(NamedTuple):
    """The training samples on which a baseline is fitted, and the test inputs that it predicts."""

    x: Any  # an array, or for bags of words a sparse matrix of SciPy
    y: Array  # (samples, outputs), with classes as ±1
    weights: Array  # the sample weights, with the mean 1
    x_test: Any
    task: Task
    seed: int
    units: Units | None = None  # the groups, times or repeats of the training samples


def as_matrix(parts: list[Rows], as_sparse: bool) -> Any:
    """Stack rows of inputs as scikit-learn takes them: as an array, or as a sparse matrix of SciPy."""
    tensors = [rows if isinstance(rows, Tensor) else rows.to_dense() for rows in parts]
    if not as_sparse:
        return np.concatenate([rows.to_dense().numpy() for rows in tensors])
    stacked = torch.cat([rows.to_sparse() for rows in tensors]).coalesce()
    return scipy.sparse.csr_array((stacked.values().numpy(), tuple(stacked.indices().numpy())), stacked.shape)


def _constant(data: BaselineData) -> Array:
    """Predict the weighted mean of the training targets for every test sample. That picks the most common class."""
    return np.tile(np.average(data.y, 0, data.weights), (data.x_test.shape[0], 1))


def _ridge_by_folds(data: BaselineData, alphas: Array, settings: dict[str, Any]) -> float:
    """Return the best of scikit-learn's ``alphas``, by folds that keep groups, times and repeats whole.

    One fit serves all alphas, since ``Ridge`` takes an alpha for each target, and the targets are repeated for each.
    Bags of words are slow to fit, and get only one fold.
    """
    from sklearn.linear_model import Ridge  # slow to import

    units = data.units or Units(np.arange(len(data.y)))
    folds = Folds.of(units, count=None, seed=data.seed)
    used_folds = folds.scored[-1:] if scipy.sparse.issparse(data.x) else folds.scored
    outputs, errors = data.y.shape[1], np.zeros(len(alphas))
    for fold in used_folds:
        seen, held_out = np.concatenate([folds.parts[part] for part in folds.seen(fold)]), folds.parts[fold]
        model = Ridge(alphas.repeat(outputs), **settings)
        model.fit(data.x[seen], np.tile(data.y[seen], len(alphas)), data.weights[seen])
        residuals = model.predict(data.x[held_out]).reshape(-1, len(alphas), outputs) - data.y[held_out, None]
        errors += np.average(np.square(residuals).sum(-1), axis=0, weights=data.weights[held_out])
    return float(alphas[errors.argmin()])


def _linear(data: BaselineData) -> Array:
    """Predict the test samples by ridge regression on the inputs, with a cross-validated ridge."""
    from sklearn.linear_model import Ridge, RidgeCV  # slow to import

    if scipy.sparse.issparse(data.x):
        alphas, settings = len(data.y) * _SPARSE_RIDGES, {"solver": "sparse_cg", "tol": _SPARSE_TOLERANCE}
    else:
        alphas, settings = len(data.y) * typical_variance(torch.from_numpy(data.x)) * _RIDGES, {"solver": "svd"}
    # RidgeCV leaves out single rows, which would leak where rows belong together.
    by_folds = scipy.sparse.issparse(data.x) or data.units is not None
    model = Ridge(_ridge_by_folds(data, alphas, settings), **settings) if by_folds else RidgeCV(alphas)
    return model.fit(data.x, data.y, data.weights).predict(data.x_test).reshape(data.x_test.shape[0], -1)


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


def _by_classifier(data: BaselineData, fit: Callable[[Array, np.ndarray], Any]) -> Array:
    """Predict by the classifier that ``fit`` makes of centred inputs of mean variance 1. Outputs are as boosting's."""
    labels, centre = class_index(torch.from_numpy(data.y)).numpy(), data.x.mean(0)
    spread = np.sqrt(data.x.var(0).mean()) or 1
    if len(set(labels)) == 1:
        return _constant(data)
    model = fit((data.x - centre) / spread, labels)
    probabilities = np.zeros((len(data.x_test), max(data.y.shape[1], 2)))
    probabilities[:, model.classes_] = model.predict_proba((data.x_test - centre) / spread)
    return 2 * probabilities[:, -data.y.shape[1] :] - 1  # two classes have one output, which is for the second


def _logistic(data: BaselineData) -> Array:
    """Predict the test samples by logistic regression with scikit-learn's default penalty."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    return _by_classifier(data, lambda x, labels: LogisticRegression(max_iter=1000).fit(x, labels, data.weights))


def _discriminant(data: BaselineData) -> Array:
    """Predict the test samples by linear discriminant analysis, with Ledoit and Wolf's shrinkage."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # slow to import

    def fit(x: Array, labels: np.ndarray) -> Any:
        totals = np.bincount(labels, data.weights)[np.unique(labels)]
        return LinearDiscriminantAnalysis("lsqr", shrinkage="auto", priors=totals / totals.sum()).fit(x, labels)

    return _by_classifier(data, fit)


# Each gives its outputs on the test part, like those of a readout.
BASELINES: dict[str, Callable[[BaselineData], Array]] = dict(
    zip(BASELINE_NAMES, (_constant, _linear, _boosting, _logistic, _discriminant), strict=True)
)


def are_embeddings(x: Any) -> bool:
    """Whether a matrix has many columns, most of which are finely measured, unlike pixels, counts or categories."""
    if scipy.sparse.issparse(x) or x.shape[1] < _LEAST_EMBEDDING:
        return False
    ascending = np.sort(x[:500], 0)
    return bool(np.median((np.diff(ascending, axis=0) > 0).mean(0)) > 0.5)  # the share of distinct values in a column


def baselines_for(data: BaselineData, is_probe: bool, trial: int) -> list[str]:
    """Return the names of the baselines that suit the inputs. ``is_probe`` says that those are a probe's features.

    Boosting cannot take sparse inputs, and on embeddings it is slow and poor. Elsewhere it can still take as long as
    all the methods together, so only the first few trials have it.
    """
    names = [CONSTANT, "linear"]
    if not (is_probe or are_embeddings(data.x)):
        return names if scipy.sparse.issparse(data.x) or trial >= _BOOSTED_TRIALS else [*names, "boosting"]
    if data.task == "regression":
        return names
    _, class_sizes = np.unique(class_index(torch.from_numpy(data.y)), return_counts=True)
    has_discriminant = class_sizes.min() > 1 and data.x.shape[1] <= _MOST_FOR_DISCRIMINANT
    return [*names, "logistic", "discriminant"] if has_discriminant else [*names, "logistic"]


def logits_of(name: str, outputs: torch.Tensor) -> torch.Tensor | None:
    """Convert the class outputs of the baseline ``name``, which are 2·probability - 1, to logits.

    Return ``None`` for the linear baseline, whose least-squares outputs are not probabilities.
    """
    if name == "linear":
        return None
    probabilities = ((outputs + 1) / 2).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return probabilities.logit() if outputs.shape[-1] == 1 else probabilities.log()
