"""Training: tensors in, weights out. Nothing here imports the theory."""
