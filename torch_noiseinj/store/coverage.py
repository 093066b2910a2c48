"""Which points the theory's closed form covers. The others on generated data are left to the sampled theory."""

import functools

from torch_noiseinj import theory
from torch_noiseinj.augment import AUGMENTATIONS, why_no_theory_for
from torch_noiseinj.config.points import SWEPT_KEYS, Setup, default_value, key_of
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.features import FEATURE_MAPS, Identity, is_layer
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.theory.prediction import LOSSES


@functools.cache
def why_no_theory(setup: Setup) -> str | None:
    """Return why the theory cannot predict a model and a method, even on Gaussian data; ``None`` if it can."""
    model = dict(setup.model)
    if model["train_features"]:
        return "the theory is for frozen features"
    if setup.has_user_code:
        return "the theory does not cover a custom augmentation or corruption"
    if not (model["features"] == Identity.name or is_layer(FEATURE_MAPS[model["features"]])):
        return f"the theory does not cover features={model['features']}"
    for name, key in SWEPT_KEYS.items():
        if not key.theory_applies and model[name] not in (None, default_value(name)):
            return f"the theory does not cover a {key_of(name)} other than {default_value(name)}"
    if model["loss"] not in LOSSES:
        return f"the theory does not cover loss={model['loss']}"
    if model["test_copies"] and model["test_std"] and setup.method != "none":
        return "the theory does not cover test_copies together with test_std"
    if (model["spread"], model["power"]) != (1, 0):  # the inputs have unequal variances
        variances = theory.input_variances(model["input_dim"], model["spread"], model["power"])
        kind_of_features = "identity" if model["features"] == Identity.name else "random"
        if reason := theory.why_no_prediction(variances, kind_of_features):
            return reason
    return None if setup.method == "none" else why_no_theory_for(AUGMENTATIONS[setup.method])


def theory_tunes(config: Config, setup: Setup) -> bool:
    """Whether the closed form chooses the strengths and ridges that are ``tuned``, so that no list has an effect."""
    return config.source_kind.has_teacher and config.training.metric == ERROR and not why_no_theory(setup)
