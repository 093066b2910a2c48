# @package _global_
# Every method at the strength and the ridge that the theory finds best for it, confirmed by training.
noise: {std: tuned}
dropout: {rate: tuned}
inverted_dropout: {rate: tuned}
input_dropout: {rate: tuned}
ridge: tuned
activation: sign
features_per_sample: 1
copies: 60
trials: 100
verdict: true
maps: 30
