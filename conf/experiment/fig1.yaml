# @package _global_
# The interpolation peak moves to k/n = copies. The copies and the widths are ours; the rest is the paper's.
methods: noise
formulation: [augmented, gaussian]
activation: sign
teacher: {flip_prob: 0.1}
noise: {std: 0.5}
input_dim: 500
samples_per_dim: 2
features_per_sample: [0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 3.5]
copies: [1, 2, 3]
ridge: 1e-5
trials: 200
