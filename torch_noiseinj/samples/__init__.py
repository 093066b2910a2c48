"""Samples as the fits hold them, and which of them belong together: groups, times and repeats."""
