"""The ridges that tuning tries by default, in the unit of the features.

Multiplying the features by c and the ridge by c² leaves a fit as it was. So the candidates are multiples of the
features' variance, and the tuned model does not depend on their unit.
"""

import math
import warnings

import numpy as np
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalWarning
from torch_noiseinj.features import Fixed, Identity
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.sparse import column_spreads

RELATIVE_RIDGES = [float(f"{ridge:.12g}") for ridge in np.geomspace(1e-4, 100, 13)]
_SAMPLES = 1000  # on which the variance is measured
# Random features of standardised inputs have a variance near 1, which differs a little from trial to trial. It is
# rounded to a power of this, so that all trials of a run try the same ridges.
_COARSE_STEP = 1e4
_NEARLY_ONE = 0.1  # a variance within this share of 1 counts as 1, which keeps the ridges round
_SUPPRESSED = RELATIVE_RIDGES[0] / 100  # below this relative variance, even the least ridge shrinks a weight 100 times
_DEAD = 0.01  # up to this share of the columns may be that small, as a few units of a trained encoder are


def _column_variances(rows: Tensor) -> Array:
    """Return the variance of each column of ``rows`` that varies.

    A column's squared deviations are divided by the number of its entries that are not 0. A rare word, or a feature
    that is seldom active, then counts by the size of its values and not by its rarity.
    """
    deviations, counts = column_spreads(rows.double())
    variances = (deviations / counts).cpu().numpy()
    return variances[np.isfinite(variances) & (variances > 0)]


def _rounded_median(variances: Array) -> float:
    """Return the median of the ``variances`` to six digits, or 1 if there are none."""
    return float(f"{np.median(variances):.6g}") if len(variances) else 1.0


def typical_variance(rows: Tensor) -> float:
    """Return the median variance of the columns that vary, so that a few columns in another unit do not decide it."""
    return _rounded_median(_column_variances(rows))


def ridge_unit(design: Design) -> float:
    """Return the factor for the ``RELATIVE_RIDGES``: the typical variance of the design's clean features, rounded.

    For a linear model, warn if some inputs are on so small a scale that all those ridges would suppress them.
    """
    stride = math.ceil(len(design.x) / _SAMPLES)
    variances = _column_variances(design.in_float64().subset(slice(None, None, stride)).clean_features())
    variance = _rounded_median(variances)
    if type(design.features) is Identity and (variances < _SUPPRESSED * variance).sum() > _DEAD * len(variances):
        message = (
            "the inputs have very unequal scales: some columns vary over 1,000 times less than the typical one, so the "
            "ridges that tuning tries make the model ignore them. Set data.scaling=each to standardise each column"
        )
        warnings.warn(message, NumericalWarning, stacklevel=2)
    if not isinstance(design.features, Fixed):  # random features vary by trial, but all trials must try the same ridges
        return _COARSE_STEP ** round(math.log(variance, _COARSE_STEP))
    return 1.0 if abs(variance - 1) < _NEARLY_ONE else variance
