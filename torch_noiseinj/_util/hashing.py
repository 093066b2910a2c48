"""Short, stable names for values."""

import hashlib


def short_hash(value: object) -> str:
    """Return 8 hexadecimal digits that depend only on ``repr(value)``, and so are the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
