# @package _global_
# Does the contest between noise and dropout end the same way when the features train too?
defaults: [contest, _self_]
train_features: [false, true]
inputs: {spread: 100, alignment: [0, 2]}
input_dim: 100
samples_per_dim: 2
features_per_sample: 1
trials: 40
maps: 0
