"""Noise injection, dropout and other augmentations on frozen features: trained, and predicted from theory."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from torch_noiseinj._util.version import __version__ as __version__
from torch_noiseinj.migrations.pickles import register_moved_modules

if TYPE_CHECKING:
    from torch_noiseinj import theory
    from torch_noiseinj.augment import (
        Augmentation,
        Chain,
        Dropout,
        FeatureNoise,
        Flip,
        GaussianNoise,
        InputDropout,
        InvertedDropout,
        NoiseDropout,
        OnFeatures,
        Shift,
        Sometimes,
    )
    from torch_noiseinj.data.saved_model import SavedModel, load_model
    from torch_noiseinj.diagnostics.equivalence import check_equivalence
    from torch_noiseinj.diagnostics.formulations import penalty_matrix, smoothed_activation
    from torch_noiseinj.diagnostics.own_loop import predict_sgd
    from torch_noiseinj.errors import AssumptionWarning, NumericalError, NumericalWarning
    from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier, AugmentedRidgeRegressor
    from torch_noiseinj.fit.logistic import fit_logistic
    from torch_noiseinj.fit.ridge import augmented_features, fit_ridge
    from torch_noiseinj.fit.sgd import fit_sgd
    from torch_noiseinj.model import RandomFeatures
    from torch_noiseinj.probe import FrozenFeatures
    from torch_noiseinj.run.comparison import compare
    from torch_noiseinj.run.result import Result, load_run
    from torch_noiseinj.teacher import Teacher

register_moved_modules()

__all__ = [
    "AssumptionWarning",
    "Augmentation",
    "AugmentedLogisticClassifier",
    "AugmentedRidgeClassifier",
    "AugmentedRidgeRegressor",
    "Chain",
    "Dropout",
    "FeatureNoise",
    "Flip",
    "FrozenFeatures",
    "GaussianNoise",
    "InputDropout",
    "InvertedDropout",
    "NoiseDropout",
    "NumericalError",
    "NumericalWarning",
    "OnFeatures",
    "RandomFeatures",
    "Result",
    "SavedModel",
    "Shift",
    "Sometimes",
    "Teacher",
    "augmented_features",
    "check_equivalence",
    "compare",
    "fit_logistic",
    "fit_ridge",
    "fit_sgd",
    "load_model",
    "load_run",
    "penalty_matrix",
    "predict_sgd",
    "smoothed_activation",
    "theory",
]

# Each is imported when it is first used, so that the command can give its help without torch.
_MODULES = {
    **dict.fromkeys(("Chain", "Dropout", "FeatureNoise", "Flip", "GaussianNoise", "InputDropout"), "augment"),
    **dict.fromkeys(("InvertedDropout", "NoiseDropout", "OnFeatures", "Shift", "Sometimes"), "augment"),
    **dict.fromkeys(("AssumptionWarning", "NumericalError", "NumericalWarning"), "errors"),
    **dict.fromkeys(
        ("AugmentedLogisticClassifier", "AugmentedRidgeClassifier", "AugmentedRidgeRegressor"), "estimator"
    ),
    "Augmentation": "augment",
    "FrozenFeatures": "probe",
    "Result": "run.result",
    "SavedModel": "data.saved_model",
    "RandomFeatures": "model",
    "Teacher": "teacher",
    "augmented_features": "fit.ridge",
    "check_equivalence": "diagnostics.equivalence",
    "compare": "run.comparison",
    "fit_logistic": "fit.logistic",
    "fit_ridge": "fit.ridge",
    "fit_sgd": "fit.sgd",
    "load_model": "data.saved_model",
    "load_run": "run.result",
    "penalty_matrix": "diagnostics.formulations",
    "predict_sgd": "diagnostics.own_loop",
    "smoothed_activation": "diagnostics.formulations",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in {module.name for module in pkgutil.iter_modules(__path__)} - {"__main__"}:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
