# @package _global_
defaults: [fig5, _self_]
input_dim: 200
trials: 10
