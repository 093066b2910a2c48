"""``torch_noiseinj.tables.load_model`` is another name for ``torch_noiseinj.load_model``."""

from torch_noiseinj.data.saved_model import load_model

__all__ = ["load_model"]
