# @package _global_
# Regression, with many copies and in the limit. The teacher, the activations and 70 and 100 copies are the paper's.
defaults:
  - override /teacher: relu
methods: noise
formulation: [augmented, limiting]
noise: {std: 1}
samples_per_dim: 1.5
ridge: 1e-4
activation: null
features_per_sample: null
copies: null
panels:
  a: {activation: [relu, step], copies: 70, features_per_sample: "lin:0.2:2.4:12"}
  b: {activation: softplus, copies: 100, features_per_sample: "lin:0.2:2.4:12"}
  c: {activation: softplus, copies: "log:3:100:8", features_per_sample: 1}
