# @package _global_
defaults: [fig1, _self_]
input_dim: 200
trials: 40
