# @package _global_
defaults: [fig6, _self_]
input_dim: 200
trials: 10
