# @package _global_
# A table has its own size, and every method is tuned on it.
data:
  name: table
bias_std: 0.5
input_dim: null
samples_per_dim: null
features_per_sample: null
noise: {std: tuned}
dropout: {rate: tuned}
inverted_dropout: {rate: tuned}
input_dropout: {rate: tuned}
ridge: tuned
trials: 10
verdict: true
objective: estimated  # so that a sweeper does not choose by the test part
