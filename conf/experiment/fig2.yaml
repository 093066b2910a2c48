# @package _global_
# Many copies act like the limiting formulation. The widths, the copies of (b) and the clean labels are ours.
methods: noise
formulation: [augmented, limiting]
activation: sign
noise: {std: 1}
ridge: 1e-3
trials: 100
dtype: float32  # the Gram matrix of signs is exact in any precision
input_dim: null
samples_per_dim: null
features_per_sample: null
copies: null
panels:
  a: {input_dim: 700, samples_per_dim: 1, copies: 180, features_per_sample: "lin:0.2:2:10"}
  b: {input_dim: 600, samples_per_dim: 1.5, copies: "log:4:100:8", features_per_sample: [0.5, 1, 1.5]}
