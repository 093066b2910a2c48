"""Predictions: numbers in, numbers out. Nothing here trains a model or imports the fits."""

from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.moments import moments
from torch_noiseinj.theory.prediction import predict
from torch_noiseinj.theory.translation import translate
from torch_noiseinj.theory.tuning import tune

__all__ = ["copies_needed", "moments", "predict", "translate", "tune"]
