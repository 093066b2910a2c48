# The public names. Type checkers read this file, and so does __init__.py, which imports each on first use.

from . import estimator as estimator
from . import theory as theory
from .augment import AtLayer as AtLayer
from .augment import Augmentation as Augmentation
from .augment import Chain as Chain
from .augment import ClassNoise as ClassNoise
from .augment import Dropout as Dropout
from .augment import FeatureNoise as FeatureNoise
from .augment import Flip as Flip
from .augment import GaussianNoise as GaussianNoise
from .augment import InputDropout as InputDropout
from .augment import InvertedDropout as InvertedDropout
from .augment import NoiseDropout as NoiseDropout
from .augment import OnFeatures as OnFeatures
from .augment import Shift as Shift
from .augment import Sometimes as Sometimes
from .data.saved_model import SavedModel as SavedModel
from .data.saved_model import load_model as load_model
from .diagnostics.equivalence import check_equivalence as check_equivalence
from .diagnostics.formulations import penalty_matrix as penalty_matrix
from .diagnostics.formulations import smoothed_activation as smoothed_activation
from .diagnostics.own_loop import predict_sgd as predict_sgd
from .errors import AssumptionWarning as AssumptionWarning
from .errors import NumericalError as NumericalError
from .errors import NumericalWarning as NumericalWarning
from .estimator import AugmentedLogisticClassifier as AugmentedLogisticClassifier
from .estimator import AugmentedRidgeClassifier as AugmentedRidgeClassifier
from .estimator import AugmentedRidgeRegressor as AugmentedRidgeRegressor
from .fit.logistic import fit_logistic as fit_logistic
from .fit.ridge import augmented_features as augmented_features
from .fit.ridge import fit_ridge as fit_ridge
from .fit.sgd import fit_sgd as fit_sgd
from .model import RandomFeatures as RandomFeatures
from .probe import FrozenFeatures as FrozenFeatures
from .run.comparison import compare as compare
from .run.result import Result as Result
from .run.result import load_run as load_run
from .teacher import Teacher as Teacher

__version__: str
