"""The values that keys such as ``loss`` or ``features`` can take.

Each is a registry that its own module fills. So adding a loss, say, makes it a valid value of its key, and this folder
need not import it.
"""

import collections
from typing import Any

# The choices that come with the package, by which the command refuses a mistyped one before it imports torch. A new
# choice must be listed here only if its name is so close to one of these that it would be taken for a slip.
BUILT_IN = {
    "activation": ("relu", "sign", "step", "tanh", "erf", "sigmoid", "softplus", "gelu", "silu", "identity"),
    "feature_matrix": ("gaussian", "uniform"),
    "features": ("random", "identity", "network", "pretrained"),
    "formulation": ("augmented", "gaussian", "limiting"),
    "loss": ("squared", "logistic"),
    "methods": (
        "none",
        "noise",
        "dropout",
        "inverted_dropout",
        "input_dropout",
        "feature_noise",
        "half_noise",
        "class_noise",
        "noise_dropout",
        "shift",
        "flip",
        "layer_noise",
        "layer_dropout",
    ),
    "metric": ("error", "balanced_error", "auc", "log_loss", "r2", "mae"),
    "solver": ("closed_form", "sgd"),
}

_REGISTRIES: dict[str, dict[str, Any]] = collections.defaultdict(dict)


def choices_of(key: str) -> dict[str, Any]:
    """The registry of a key: what each of its values stands for."""
    return _REGISTRIES[key]
