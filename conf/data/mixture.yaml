# @package _global_
# Gaussian classes. Their theory is sampled, which takes longer than a closed form, so the problem is smaller.
data:
  name: mixture
input_dim: 100
