"""Noise injection and dropout for random-feature models: trained, and predicted from theory."""

from torch_noiseinj import theory
from torch_noiseinj.augment import Dropout, GaussianNoise, InputDropout, InvertedDropout
from torch_noiseinj.equivalence import check_equivalence
from torch_noiseinj.errors import AssumptionWarning, NumericalError, NumericalWarning
from torch_noiseinj.fit.ridge import augmented_features, fit_ridge
from torch_noiseinj.fit.sgd import fit_sgd
from torch_noiseinj.formulations import penalty_matrix, smoothed_activation
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.teacher import Teacher

__version__ = "0.1.0"

__all__ = [
    "AssumptionWarning",
    "Dropout",
    "GaussianNoise",
    "InputDropout",
    "InvertedDropout",
    "NumericalError",
    "NumericalWarning",
    "RandomFeatures",
    "Teacher",
    "augmented_features",
    "check_equivalence",
    "fit_ridge",
    "fit_sgd",
    "penalty_matrix",
    "smoothed_activation",
    "theory",
]
