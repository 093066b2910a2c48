"""Runs: config → plan → trials → stored records → reports. Only this package knows Hydra and TensorBoard."""
