"""Data sources: each gives the training and the test part for a seed. No later step asks which one it was."""

from torch_noiseinj.data import generated, given, synthetic  # noqa: F401 (they register their sources)
from torch_noiseinj.data.source import SOURCES, Size, Source, Split

__all__ = ["SOURCES", "Size", "Source", "Split"]
