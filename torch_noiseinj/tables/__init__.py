"""Real tables: reading them, encoding them, and saving the model fitted on them."""

from torch_noiseinj.tables.saved import load_model

__all__ = ["load_model"]
