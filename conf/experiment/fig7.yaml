# @package _global_
# How many copies noise and dropout need to reach their limits. All settings are ours.
methods: [noise, dropout]
formulation: [augmented, limiting]
activation: [relu, sign, erf]
noise: {std: 1}
dropout: {rate: 0.3}
features_per_sample: 1
copies: log:2:128:7
