"""Noise injection, dropout and other augmentations on frozen features: trained, and predicted from theory."""

import lazy_loader

from torch_noiseinj._util.version import __version__ as __version__
from torch_noiseinj.migrations.pickles import register_moved_modules

register_moved_modules()

# __init__.pyi lists the public names. Each is imported on first use, so that the command's help needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
