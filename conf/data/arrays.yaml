# @package _global_
defaults: [table, _self_]
data:
  name: arrays
  scaling: null  # a matrix is standardised, and other arrays are not
baselines: false  # boosting is slow on many inputs
