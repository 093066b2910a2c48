"""The check of the paper's figure 3: do real features act like their Gaussian equivalent?"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from torch_noiseinj._util.checks import Array, check_count
from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.augment.base import check_has_distribution
from torch_noiseinj.errors import AssumptionWarning
from torch_noiseinj.features import as_layer
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.models import layer_of
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.theory.moments import moments
from torch_noiseinj.theory.prediction import warn_if_uncorrelated

EDGES = np.linspace(-4, 4, 33)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
GAUSSIAN_DENSITY = np.diff(ndtr(EDGES)) / np.diff(EDGES)
_KOLMOGOROV_95 = 1.358  # the 95% quantile of the Kolmogorov distribution
_SAMPLES_AT_ONCE = 4096  # it decides which copies a seed gives
_MOST_NORM_SPREAD = 0.15  # a warning comes if the norms of F's columns are typically further than this from 1


def sampling_distance(samples: int) -> float:
    """Return the Kolmogorov distance under which that many truly Gaussian values stay 95% of the time."""
    return _KOLMOGOROV_95 / math.sqrt(samples)


@dataclass(frozen=True)
class Equivalence:
    """How close a model's outputs come to the Gaussian distribution that the theory assumes for them.

    It compares the distribution of ν, the teacher's projection of an input plus the outputs for two copies of that
    input, with its Gaussian equivalent. Both are standardised by the mean and the variance of the latter.

    ``distance`` is the Kolmogorov distance between the two: no probability P(ν ≤ t) is further off.
    Sampling alone keeps it under ``sampling_distance``. The densities are means over bins at ``centres``.
    """

    distance: float
    sampling_distance: float
    centres: Array
    density: Array
    gaussian_density: Array

    def plot(self, axes: Any) -> None:
        """Overlay the two densities on Matplotlib ``axes``."""
        axes.plot(self.centres, self.gaussian_density, label="Gaussian equivalent")
        axes.plot(self.centres, self.density, "o", label=f"measured, distance {self.distance:.3f}")
        axes.set(xlabel="standardised ν", ylabel="density")
        axes.legend()


def compare(design: Design, w: Tensor, direction: Tensor, samples: int) -> Equivalence:
    """Measure how far the outputs of the readout ``w`` are from their Gaussian equivalent, on new Gaussian inputs.

    For each input a, it sums the projection of a on ``direction`` and the outputs for two copies of a. The design gives
    the features, the augmentation and the seed; its own inputs are not used.
    """
    layer = as_layer(design.features, "the equivalence check")
    rng, sums = numpy_stream(design.seed, Stream.EQUIVALENCE), []
    for start in range(0, samples, _SAMPLES_AT_ONCE):
        shape = min(_SAMPLES_AT_ONCE, samples - start), len(direction)
        x = torch.from_numpy(rng.standard_normal(shape)).to(w.device)
        fresh = replace(design.in_float64(), x=x, seed=derive_seed(design.seed, Stream.EQUIVALENCE, start))
        sums.append(x @ direction + fresh.materialised(2).sum(0) @ w)
    # The mean and the variance that the same sum has under the Gaussian equivalent of the features. A part that the two
    # copies share counts twice in the sum, and so four times in its variance. A part of each copy counts twice there.
    mu, input_weights = moments(layer.activation, design.augmentation), layer.matrix @ w
    mean = 2 * mu.mu0 * w.sum()
    from_input = (direction + 2 * mu.mu1_shared * input_weights).square().sum()
    from_input_noise = 2 * mu.mu1_copy**2 * input_weights @ input_weights
    from_nonlinearity = (4 * mu.mu2_sq + 2 * mu.mu3_sq) * w @ w
    std = (from_input + from_input_noise + from_nonlinearity).sqrt()
    nu = np.sort(((torch.cat(sums) - mean) / std).cpu().numpy())
    # The Kolmogorov distance: the largest gap between the normal distribution function and that of the sorted values.
    distance = np.abs(ndtr(nu) - (np.arange(samples) + 0.5) / samples).max() + 0.5 / samples
    density = np.histogram(nu, EDGES)[0] / (samples * np.diff(EDGES))
    return Equivalence(float(distance), sampling_distance(samples), CENTRES, density, GAUSSIAN_DENSITY)


def check_equivalence(
    model: RandomFeatures,
    augmentation: Augmentation | None = None,
    *,
    direction: Any = None,
    samples: int = 20_000,
    seed: int = 0,
) -> Equivalence:
    """Test the conjecture behind the theory for this model's activation, F and readout, on Gaussian inputs.

    A fitted readout is the sharper test; a zero one is replaced by a random one. ``direction`` is the
    teacher vector ξ, by default a random one. Warns of an activation or an F outside the assumptions.
    """
    layer = layer_of(model, "check_equivalence")
    check_has_distribution(check_augmentation(augmentation), "check_equivalence")
    design = checked_design(model, np.zeros((1, model.in_features)), augmentation, seed)
    samples, device = check_count("samples", samples), model.F.device
    if model.readout.numel() != model.num_features:
        raise ValueError("the equivalence check needs a model with one output")
    warn_if_uncorrelated(layer.activation)
    norms = layer.matrix.norm(dim=0)
    if (spread := float((norms - 1).square().mean().sqrt())) > _MOST_NORM_SPREAD:
        message = (
            f"the theory assumes that the columns of F have norm 1, but their norms are typically {spread:.2g} away "
            "from 1. Normalise the columns, or expect its predictions to be off"
        )
        warnings.warn(message, AssumptionWarning, stacklevel=2)
    rng = numpy_stream(seed, Stream.TEACHER)
    w = model.readout.detach().double().flatten()
    xi = as_tensor("direction", rng.standard_normal(model.in_features) if direction is None else direction, device)
    if xi.shape != (model.in_features,) or not xi.any():
        raise ValueError(f"direction must be a nonzero vector of length {model.in_features}")
    if not w.any():
        w = w.new_tensor(rng.standard_normal(len(w))) / math.sqrt(len(w))
    with full_precision(device), torch.no_grad():
        return compare(design, w, xi / xi.norm(), samples)
