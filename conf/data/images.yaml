# @package _global_
defaults: [arrays, _self_]
data:
  name: images
  scaling: none
methods: [none, noise, shift]
tuning:
  std: [0, 0.05, 0.1, 0.2, 0.4]  # of pixels in [0, 1]
copies: 8
trials: 5
