"""Hydra configuration, installed as ``torch_noiseinj.conf``."""
