# docs/configuration.md explains every key.
defaults:
  - optional registered: keys  # of augmentations that this file does not name
  - _self_
  - teacher: sign
  - data: synthetic
  - experiment: null
  - override hydra/job_logging: none

methods: [none, noise, dropout]
noise: {std: 0.5}
dropout: {rate: 0.3}
inverted_dropout: {rate: 0.3}
input_dropout: {rate: 0.2}
feature_noise: {std: tuned}
half_noise: {std: tuned}
noise_dropout: {std: tuned, rate: 0.2}
shift: {pixels: tuned}
flip: {probability: tuned}
features: random
train_features: false
loss: squared
formulation: augmented
activation: relu
feature_matrix: gaussian
bias_std: 0
pretrained: {name: null, image_size: null}
network: {_target_: null}
custom: {}
test_std: 0
corruptions: []

input_dim: 300
inputs: {spread: 1, power: 0, alignment: 1}
samples_per_dim: 2
features_per_sample: lin:0.2:3:15
num_features: null
copies: 20
test_copies: 0
ridge: 1e-3
panels: {}

data:
  path: null
  target: null
  labels: null
  task: auto
  delimiter: null
  decimal: null
  encoding: utf-8-sig
  header: null
  sheet: null
  date_order: null
  multiline: null
  drop: []
  categorical: []
  numeric: []
  missing: impute
  missing_values: []
  scaling: each
  test_fraction: 0.25
  test_path: null
  stratify: true
  split: auto
  repeats: auto
  group: null
  time: null
  text: []
  max_rows: null
  max_test_rows: null
  image_size: null

train_samples: null
label_noise: 0
metric: error
class_weight: null
tuning:
  std: [0, 0.1, 0.25, 0.5, 1, 2]
  rate: [0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9]
  pixels: [0, 1, 2]
  probability: [0, 0.5]
  ridge: auto
  extend_ridge: true
  leave_one_out: auto
  folds: null
  patience: 2
  dtype: float32

solver: closed_form
sgd:
  steps: null
  batch_size: 256
  lr: null
  momentum: 0.9
  average: true
trainer:
  steps: null
  batch_size: 64
  lr: null
  weight_decay: [0, 1e-4, 1e-3, 1e-2, 1e-1]
  dtype: float32

trials: 20
test_samples: 4000
seed: 0
device: auto
dtype: float64
shards: 1
shard: 0

out: null
x_axis: null
verdict: false
copies_margin: null
maps: null
map_axes: null
style: screen
objective: test
equivalence: false
bias_variance: false
learning_curves: true
curve_trials: 3
baselines: true

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/.launch/${now:%Y-%m-%d_%H-%M-%S_%f}
  job:
    name: noiseinj
    chdir: false
  help:
    app_name: noiseinj
    header: |
      Compare plain ridge, noise injection and dropout, measured and predicted.

        noiseinj [KEY=VALUE ...]        run; sizes, copies, ridge and strengths take lists and grids
                                        such as lin:0.5:3:6 or log:1e-4:1:9
        noiseinj -m KEY=A,B ...         a sweep, which ends with one merged result
        noiseinj report FOLDER ...      rebuild the reports of a run or a sweep, or compare several runs
        noiseinj predict MODEL DATA     predict with the model saved by a run on a table, arrays or images
