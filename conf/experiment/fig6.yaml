# @package _global_
# Plain ridge, noise, dropout and their limits. The activations, the copies and the clean labels are the paper's.
formulation: [augmented, limiting]
noise: {std: 1}
dropout: {rate: 0.3}
ridge: 1e-4
features_per_sample: lin:0.2:2:10
activation: null
copies: null
panels:
  a: {activation: sigmoid, copies: 60}
  b: {activation: erf, copies: 40}
  c: {activation: relu, copies: 60}
  d: {activation: sign, copies: 60}
