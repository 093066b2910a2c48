"""The predicted errors of a user's own training loop, against its steps."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array, check_choice, check_count, check_drawn_copies, check_number
from torch_noiseinj._util.devices import CPU, full_precision
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR
from torch_noiseinj.diagnostics.loop_problem import LoopProblem, loop_problem
from torch_noiseinj.errors import AssumptionWarning, NumericalError
from torch_noiseinj.fit.arguments import ReadoutModel, checked_design, checked_targets
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.memory import FLOAT64_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.metrics import METRICS, Task, class_index
from torch_noiseinj.theory.descent import Trajectory, expected_test_error, expected_wrong_classes
from torch_noiseinj.theory.epochs import Batches, epoch_trajectory, stability
from torch_noiseinj.theory.gradient_noise import Stability

_EVEN_POINTS = 500  # a curve of more steps has about this many evenly spaced points
_EARLY_POINTS = 50  # and this many that are evenly spaced in the logarithm, as the errors fall fastest at first
_TEST_ROWS = 2048  # whose features and outputs are held at once
# Above this share of the largest stable rate the prediction can be off by more than a tenth, unless the batches have so
# little noise that its feedback stays below the second number.
_RELIABLE_SHARE, _NEGLIGIBLE_FEEDBACK = 0.5, 0.1
_PATH_ARRAYS = 4  # of steps × outputs × features: the readout's means and variances, while they are stacked


class ScalarWriter(Protocol):
    """What ``SGDCurve.log`` needs of a ``SummaryWriter``."""

    def add_scalar(self, tag: str, value: float, step: int, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class SGDCurve:
    """The errors that ``predict_sgd`` expects, as means over all the batches and copies that a loop might draw.

    Attributes:
        steps: The number of optimiser steps after which each error holds, from 1 to the last step. A curve of up to
            500 steps has every one.
        train_error: The loss without the ridge, on all copies of all samples: half the squared residual, summed over
            the outputs and averaged over the copies.
        test_error: On the clean test samples, the mean squared error without the half, or for classification the share
            of wrong classes. It is ``None`` without test samples.
        task: ``"regression"`` or ``"classification"``, which says which of the two the test error is.
    """

    steps: np.ndarray
    train_error: Array
    test_error: Array | None
    task: Task

    def log(
        self,
        writer: ScalarWriter,
        *,
        train_tag: str = f"{TRAIN_ERROR}/predicted",
        test_tag: str = f"{TEST_ERROR}/predicted",
    ) -> None:
        """Write both curves to a TensorBoard ``SummaryWriter``, as scalars against the step.

        The default tags can share a writer with the loop's own. TensorBoard draws curves in one chart if they have the
        same tag and different folders. For that, pass a second writer, and the tags that the loop uses.
        """
        if not hasattr(writer, "add_scalar"):
            raise ValueError(f"log needs a SummaryWriter, such as SummaryWriter('runs/predicted'); got {writer!r}")
        for tag, errors in ((train_tag, self.train_error), (test_tag, self.test_error)):
            if errors is not None:
                for step, error in zip(self.steps.tolist(), errors.tolist(), strict=True):
                    writer.add_scalar(tag, error, step)
        if hasattr(writer, "flush"):
            writer.flush()


def predict_sgd(
    model: ReadoutModel,
    x: Any,
    y: Any,
    *,
    lr: float,
    batch_size: int,
    steps: int,
    augmentation: Any = None,
    copies: float = math.inf,
    ridge: float = 0.0,
    momentum: float = 0.0,
    test: tuple[Any, Any] | None = None,
    task: Task | None = None,
    intercept: bool = False,
    replacement: bool = False,
    drop_last: bool = False,
    seed: int = 0,
) -> SGDCurve:
    """Predict the training error and the test error of your own training loop at each step, without running it.

    The loop starts from a zero readout, takes batches from ``DataLoader(..., batch_size, shuffle=True)``, and lets
    ``torch.optim.SGD(lr=lr, momentum=momentum, weight_decay=ridge)`` minimise half the mean squared error. With several
    outputs, that loss is summed over them, as in ``fit_ridge``. The model is left as it is. A learning rate at which
    the loop diverges raises ``NumericalError``, which names the largest stable one.

    Args:
        steps: The number of optimiser steps, which is the epochs times ``len(loader)``.
        augmentation: One of this package's, or any module or function on a batch of inputs. If ``fit_ridge`` has no
            exact limit for it, the moments of fresh copies are estimated from a large sample of them.
        copies: ``math.inf`` for a loop that perturbs each batch afresh, as ``model(x, augmentation)`` does. A number
            for a loop over a fixed data set: all the rows that ``augmented_features`` gives for the same ``seed``.
            Without an augmentation, the data set is the samples themselves.
        test: The test inputs and their targets.
        task: ``"regression"`` or ``"classification"``. By default it is classification if all targets are ±1, with one
            column for two classes, or a column for each class.
        intercept: Whether the loop also trains a bias from zero, with the same weight decay. If the model's
            ``readout_bias`` is a parameter that requires a gradient, it does so in any case.
        replacement: Whether the loop draws its batches with replacement, as by ``torch.randint``, and not in epochs.
        drop_last: Whether the ``DataLoader`` drops the last batch of an epoch, if that is smaller.
        seed: Fixes the copies that are drawn.
    """
    lr, ridge = check_number("lr", lr, positive=True), check_number("ridge", ridge)
    momentum, copies = check_number("momentum", momentum, below=1), check_drawn_copies(copies)
    logged_steps = _logged_steps(check_count("steps", steps))
    design = _dense_design(model, x, augmentation, seed)
    y = checked_targets(design, y)[0].y
    held_out = None if test is None else _checked_test(model, test, design.width, y.shape[1])
    task = _checked_task(task, [y] if held_out is None else [y, held_out.y])
    rows = len(y) * (1 if copies == math.inf else int(design.distinct_copies(copies)))
    batches = _checked_batches(rows, batch_size, replacement, drop_last)
    path_bytes = FLOAT64_BYTES * _PATH_ARRAYS * len(logged_steps) * y.shape[1] * design.width
    check_memory(path_bytes, CPU, "predict_sgd needs fewer outputs or features")
    _warn_if_trained(model)
    intercept = bool(intercept) or (model.readout_bias is not None and model.readout_bias.requires_grad)

    with full_precision(y.device), torch.no_grad():
        problem = loop_problem(design, y, copies, intercept)
        _check_stable(stability(problem.least_squares, problem.noise, batches, ridge, momentum), lr)
        path = epoch_trajectory(
            problem.least_squares, problem.noise, batches, logged_steps.tolist(), ridge=ridge, lr=lr, momentum=momentum
        )
        test_error = None if held_out is None else _test_error(problem, path, held_out, task)
    return SGDCurve(logged_steps, path.train_error, test_error, task)


def _logged_steps(last: int) -> np.ndarray:
    """Return the steps that a curve has, in ascending order from 1 to ``last``."""
    stride = math.ceil(last / _EVEN_POINTS)
    return np.union1d(np.arange(stride, last + 1, stride), np.geomspace(1, last, _EARLY_POINTS).round().astype(int))


def _dense_design(model: ReadoutModel, x: Any, augmentation: Any, seed: int) -> Design:
    """Check a user's inputs, which must be dense, and return their design in float64."""
    design = checked_design(model, x, augmentation, seed)
    if not design.has_dense_rows:
        raise ValueError(
            "predict_sgd needs dense inputs, as it takes memory in the square of their width. Convert them with "
            "toarray() or to_dense()"
        )
    return design.in_float64()


def _checked_test(model: ReadoutModel, test: Any, width: int, outputs: int) -> HeldOut:
    """Check a user's test inputs and targets, given the training part's numbers of features and of outputs."""
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise ValueError(f"test must be a pair (x_test, y_test) or None, got {type(test).__name__}")
    try:
        design = _dense_design(model, test[0], None, 0)
        y = checked_targets(design, test[1])[0].y
    except ValueError as error:
        raise ValueError(f"in test, {error}") from error
    if (design.width, y.shape[1]) != (width, outputs):
        raise ValueError(
            f"the test samples have {design.width} features and {y.shape[1]} outputs, but the training samples have "
            f"{width} and {outputs}; give both in the same shape"
        )
    return HeldOut(design.x, y)


def _checked_task(task: Task | None, targets: list[Tensor]) -> Task:
    """Return the user's ``task`` after checking it against the ``targets``, or else the task that they suggest."""
    y = torch.cat(targets)
    has_one_class_each = y.shape[1] == 1 or bool(((y > 0).sum(1) == 1).all())
    are_classes = bool((y.abs() == 1).all()) and has_one_class_each
    if task is None:
        return "classification" if are_classes else "regression"
    check_choice("task", task, METRICS)
    are_one_hot = y.shape[1] > 1 and has_one_class_each and bool(((y == 0) | (y == 1)).all())
    if task == "classification" and not (are_classes or are_one_hot):
        raise ValueError(
            "task='classification' needs targets of -1 and 1 for two classes, or else a column for each class, with 1 "
            "for the sample's class and -1 or 0 for the others. Train the loop on such targets, or use "
            "task='regression'"
        )
    return task


def _checked_batches(rows: int, batch_size: int, replacement: bool, drop_last: bool) -> Batches:
    """Check how a user's loop draws its batches from a data set of that many ``rows``."""
    batch_size = check_count("batch_size", batch_size)
    if drop_last and replacement:
        raise ValueError("drop_last is for epochs, which replacement=True does not have; leave out one of the two")
    if drop_last and batch_size > rows:
        raise ValueError(f"batch_size={batch_size} with drop_last leaves no batch of the {rows} rows; lower batch_size")
    return Batches(rows, batch_size, bool(replacement), bool(drop_last))


def _warn_if_trained(model: ReadoutModel) -> None:
    """Warn if a loop on this model would not start from zero."""
    if model.readout.any() or (model.readout_bias is not None and model.readout_bias.any()):
        warnings.warn(
            "the model's readout is not zero, but the predicted curve is that of a loop which starts from zero. Call "
            "predict_sgd before training, or reset the model with model.set_readout(torch.zeros_like(model.readout))",
            AssumptionWarning,
            stacklevel=3,
        )


def _check_stable(loop: Stability, lr: float) -> None:
    """Raise ``NumericalError`` if SGD diverges at the rate ``lr``, and warn if its noise brings it near to that.

    The ``feedback`` is the factor by which the weights' variance reproduces itself, so SGD diverges from 1 up. The
    warning comes if the batches' noise matters, and twice the rate would diverge.
    """
    feedback = loop.feedback(lr)
    if feedback >= 1:
        raise NumericalError(
            f"SGD diverges with lr={lr:g}: the largest stable learning rate is about {loop.largest_lr():.3g} for these "
            "features, this batch_size and this momentum. Lower lr"
        )
    if feedback > _NEGLIGIBLE_FEEDBACK and loop.feedback(lr / _RELIABLE_SHARE) >= 1:
        warnings.warn(
            f"lr={lr:g} is near the largest stable learning rate, which is about {loop.largest_lr():.3g}. Single loops "
            "then vary widely, and the prediction is rough. Lower lr, or raise batch_size",
            AssumptionWarning,
            stacklevel=3,
        )


def _test_error(problem: LoopProblem, path: Trajectory, test: HeldOut, task: Task) -> Array:
    """Return the expected test error at each step of ``path``."""
    outputs = test.y.shape[1]
    total = np.zeros(len(path.train_error))  # the errors summed over the samples, for each step
    for x, y in zip(test.x[:].split(_TEST_ROWS), test.y.cpu().split(_TEST_ROWS), strict=True):
        features = problem.clean_features(x)
        if task == "classification" and outputs > 1:
            total += len(y) * expected_wrong_classes(path, features, class_index(y).numpy())
            continue
        for output, targets in enumerate(y.T.numpy()):
            of_output = path._replace(mean=path.mean[:, output], variance=path.variance[:, output])
            total += len(y) / outputs * expected_test_error(of_output, features, targets, task == "classification")
    return total / len(test.y)
