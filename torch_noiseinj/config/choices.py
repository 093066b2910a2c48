"""The values that keys such as ``loss`` or ``features`` can take.

Each is a registry that its own module fills. So adding a loss, say, makes it a valid value of its key, and this folder
need not import it.
"""

import collections
from typing import Any

_REGISTRIES: dict[str, dict[str, Any]] = collections.defaultdict(dict)


def choices_of(key: str) -> dict[str, Any]:
    """The registry of a key: what each of its values stands for."""
    return _REGISTRIES[key]
