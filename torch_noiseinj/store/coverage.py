"""Which points the theory covers. It tunes those, and each trial tunes the others by cross-validation."""

import functools

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.augment.base import why_no_law
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import SWEPT_KEYS, Setup
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.features import FEATURE_MAPS, is_layer
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.theory.prediction import LOSSES


@functools.cache
def why_no_theory(setup: Setup) -> str | None:
    """Return why the theory cannot predict a model and a method, even on Gaussian data; ``None`` if it can."""
    model = dict(setup.model)
    if setup.has_user_code:
        return "the theory does not cover a custom augmentation or corruption"
    if not is_layer(FEATURE_MAPS[model["features"]]):
        return f"the theory does not cover features={model['features']}"
    for name, value in model.items():
        if not SWEPT_KEYS[name].theory_applies and value != default_of(name):
            return f"the theory does not cover a {name} other than {default_of(name)}"
    if model["loss"] not in LOSSES:
        return f"the theory does not cover loss={model['loss']}"
    return None if setup.method == "none" else why_no_law(AUGMENTATIONS[setup.method])


def theory_tunes(config: Config, setup: Setup) -> bool:
    """Whether the theory, rather than cross-validation, chooses the strengths and ridges that are set to ``tuned``."""
    return config.teacher is not None and config.training.metric == ERROR and not why_no_theory(setup)
