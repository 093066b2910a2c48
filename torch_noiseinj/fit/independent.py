"""Infinitely many copies for any loss, where the entries of a copy are perturbed independently.

A copy's output then has the mean wᵀx̄ and the variance Σ_j w_j²·Var x_j, and is taken to be Gaussian (Wang and Manning,
2013). That is exact for noise, and for the squared loss. For dropout it is an approximation, which needs many entries.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment.base import Augmentation, check_has_law, drops
from torch_noiseinj.features import Identity, as_layer, with_preactivations
from torch_noiseinj.fit.design import Design, chunk_rows
from torch_noiseinj.fit.marginal import column_law, dropout_moments, is_linear
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.sparse import entries, with_values


class Moments(NamedTuple):
    """The variances are those of the entries that ``mixing`` turns into features, or else of the features.

    A single row of them holds for all samples.
    """

    samples: slice
    means: Tensor
    variances: Tensor
    mixing: Tensor | None = None


def check_independent(loss: Loss, augmentation: Augmentation | None, linear: bool, outputs: int) -> None:
    """``linear`` says that the features are a linear function of the inputs."""
    what = f"copies=inf with loss={loss.name}"
    check_has_law(augmentation, what)
    if augmentation is not None and augmentation.stage == "input" and not linear:
        raise ValueError(
            f"{what} needs entries that are perturbed independently, which {augmentation.method} gives only in a "
            "linear model (features=identity). Use a finite number of copies"
        )
    if augmentation is not None and loss.classifies and outputs > 1:
        raise ValueError(f"{what} is for two classes, but there are {outputs}. Use a finite number of copies")


def is_approximate(loss: Loss, augmentation: Augmentation | None) -> bool:
    return loss is not SQUARED and augmentation is not None and drops(augmentation)


def _entrywise(values: Tensor, augmentation: Augmentation, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The means and the variances of ``values``, whose rows have ``shape``, once they are perturbed."""
    own = entries(values)
    law, scales = column_law(augmentation, own.new_empty(1, *shape))
    if not drops(augmentation):
        return values, (scales * (law.std + law.added) * own.new_ones(1, values.shape[1])) ** 2
    if augmentation.stage == "input":
        means, variances = own, (law.std * own) ** 2
    else:
        means, variances = dropout_moments(ACTIVATIONS["identity"], law, own)
    return (with_values(values, means), with_values(values, variances)) if values.is_sparse else (means, variances)


def independent_moments(design: Design) -> Iterator[Moments]:
    """Of a design with an augmentation that ``check_independent`` accepts."""
    augmentation, features = design.augmentation, design.features
    assert augmentation is not None and (augmentation.stage != "input" or is_linear(features))
    if design.x.is_sparse:
        yield Moments(slice(None), *_entrywise(design.x, augmentation, design.x.shape[1:]))
        return
    span = chunk_rows(max(design.x.shape[1], design.width), design.x.device)
    for start in range(0, len(design.x), span):
        samples = slice(start, start + span)
        x = design.x[samples].double()
        if augmentation.stage == "input":
            _, variances = _entrywise(x, augmentation, x.shape[1:] if design.form is None else design.form.shape)
            mixing = None if type(features) is Identity else as_layer(features, "copies=inf").matrix
            yield Moments(samples, design.clean(x), variances, mixing)
        elif augmentation.stage == "preactivation":
            layer, law = with_preactivations(features, "dropout"), augmentation.law(augmentation.strength)
            yield Moments(samples, *dropout_moments(layer.activation, law, layer.preactivations(x)))
        else:
            yield Moments(samples, *_entrywise(design.clean(x), augmentation, (design.width,)))
