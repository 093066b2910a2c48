# @package _global_
defaults: [fig3, _self_]
input_dim: 200
trials: 10
