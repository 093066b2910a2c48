# @package _global_
# Real features against their Gaussian equivalent, along a fitted readout. The two kinds of F are the paper's.
methods: noise
activation: [relu, sign]
feature_matrix: [gaussian, uniform]
noise: {std: 0.5}
features_per_sample: 1
copies: 10
ridge: 1e-2
equivalence: true
