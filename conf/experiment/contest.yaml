# @package _global_
# When does noise beat dropout? The inputs differ in variance, and the teacher reads the quiet ones or the loud ones.
methods: [none, noise, input_dropout]
noise: {std: tuned}
dropout: {rate: tuned}
inverted_dropout: {rate: tuned}
input_dropout: {rate: tuned}
ridge: tuned
activation: tanh
teacher: {flip_prob: 0.1}
# Standardising the inputs turns each of these problems into the one at spread 1, which is therefore a rival too.
inputs: {spread: [1, 10, 100], alignment: [0, 1, 2]}
input_dim: 200
samples_per_dim: 1
features_per_sample: 2
copies: 60
trials: 50
x_axis: inputs.alignment
verdict: true
map_axes: [inputs.spread, inputs.alignment]
