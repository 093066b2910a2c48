# @package _global_
defaults: [fig7, _self_]
input_dim: 200
trials: 10
