"""The errors that theory predicts, computed from a setting alone. Nothing here trains a model or imports the fits.

The source is Dhifallah and Lu, "On the Inherent Regularization Effects of Noise Injection During Training" (ICML 2021).
Equation numbers refer to that paper, and docs/theory.md states the formulas. The modules share these symbols:

    p, n, k    the number of inputs, of training samples and of features
    α, η, δ    the ratios n/p (``samples_per_dim``), k/n (``features_per_sample``) and k/p
    a, y, ξ    a sample's standard Gaussian inputs, its label, and the unit vector by which the teacher scores it: ξᵀa
    F, σ, w    the p×k random matrix, the activation and the readout, so that the model's output is wᵀσ(Fᵀa)
    κ          an eigenvalue of FᵀF
    λ, r       the ridge, and 1/copies

A prediction takes three steps. ``moments.py`` reduces the activation and the augmentation to five numbers. From those,
``saddle.py`` (squared loss) or ``logistic.py`` computes a few statistics of the fitted readout, and ``prediction.py``
turns the statistics into errors. ``tuning.py``, ``convergence.py`` and ``translation.py`` search over such predictions.
``covariances.py`` (real data) and ``descent.py`` (SGD) start from measured matrices instead of the five numbers.
"""

from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.moments import moments
from torch_noiseinj.theory.prediction import predict
from torch_noiseinj.theory.translation import translate
from torch_noiseinj.theory.tuning import tune

__all__ = ["copies_needed", "moments", "predict", "translate", "tune"]
