"""The errors that theory predicts, computed from a setting alone. Nothing here trains a model or imports the fits.

The source is Dhifallah and Lu, "On the Inherent Regularization Effects of Noise Injection During Training" (ICML 2021).
Equation numbers refer to that paper, and docs/reference/theory.md states the formulas. The modules share these symbols:

    p, n, k    the number of inputs, of training samples and of features
    α, η, δ    the ratios n/p (``samples_per_dim``), k/n (``features_per_sample``) and k/p
    a, y, ξ    a sample's Gaussian inputs, its label, and the teacher's weights: the score ξᵀa has the variance 1
    s          the variances of the inputs, which are all 1 in the paper
    F, σ, w    the p×k random matrix, the activation and the readout, so that the model's output is wᵀσ(Fᵀa)
    κ          an eigenvalue of FᵀF
    λ, r       the ridge, and 1/copies

``prediction.py`` declares and checks the arguments that the public functions share. A prediction takes three steps.
``moments.py`` reduces the activation and the augmentation to five numbers. From those, ``saddle.py`` (squared loss) or
``logistic.py`` computes a few statistics of the fitted readout, by the averages in ``spectrum.py`` or ``unequal.py``.
``setting.py`` and ``labels.py`` turn the statistics into errors. ``tuning.py``, ``convergence.py`` and
``translation.py`` search over such predictions, and ``optimal.py`` bounds them from below. ``covariances.py`` and
``pools.py`` (real data) and ``descent.py`` (SGD) start from measured matrices instead of the five numbers.
"""

from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.labels import why_no_theory_for_teacher
from torch_noiseinj.theory.moments import moments
from torch_noiseinj.theory.optimal import best_possible, has_best_possible
from torch_noiseinj.theory.prediction import predict
from torch_noiseinj.theory.translation import translate
from torch_noiseinj.theory.tuning import tune
from torch_noiseinj.theory.variances import input_variances, signal_shares, why_no_prediction

__all__ = [
    "best_possible",
    "copies_needed",
    "has_best_possible",
    "input_variances",
    "moments",
    "predict",
    "signal_shares",
    "translate",
    "tune",
    "why_no_prediction",
    "why_no_theory_for_teacher",
]
