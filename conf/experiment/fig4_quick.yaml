# @package _global_
defaults: [fig4, _self_]
input_dim: 200
trials: 10
