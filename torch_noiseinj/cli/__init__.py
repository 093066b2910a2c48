"""The ``noiseinj`` command: its subcommands, and Hydra's overrides and jobs."""

from torch_noiseinj.cli.command import main

__all__ = ["main"]
