# @package _global_
# The effect of the noise level: (a) at fixed copies, (b) in the limit, (c) its optimum. 0.5 and 4 are the paper's.
methods: noise
ridge: 1e-4
activation: null
formulation: null
noise: {std: null}
features_per_sample: null
copies: 50
panels:
  a: {activation: relu, formulation: augmented, noise: {std: [0.1, 0.5, 1]}, features_per_sample: "lin:0.2:2:10"}
  b: {activation: relu, formulation: limiting, noise: {std: [0.5, 1, 4]}, features_per_sample: "lin:0.2:2:10"}
  c: {activation: [sign, relu], formulation: augmented, noise: {std: "log:0.25:4:9"}, features_per_sample: 1}
