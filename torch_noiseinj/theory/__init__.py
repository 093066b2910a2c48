"""Predictions: numbers in, numbers out. Nothing here trains a model or imports the fits."""

from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.prediction import Prediction, predict

__all__ = ["Moments", "Prediction", "moments", "predict"]
