# @package _global_
# The best linear probe for few labels: on embeddings as they are, or on those of features=pretrained or a network.
defaults:
  - override /data: arrays
data: {scaling: none}
features: identity
methods: [none, feature_noise, inverted_dropout, class_noise]
loss: logistic
copies: inf
tuning:
  std: [0, 0.5, 1, 2, 4]
  rate: [0, 0.25, 0.5, 0.75]
  relative_std: true
recommend: best
trials: 5
learning_curves: false
baselines: true
