# @package _global_
defaults: [fig2, _self_]
input_dim: 250
trials: 30
