"""Choosing an augmentation and a ridge by cross-validation."""
