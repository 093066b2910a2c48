# Every key with its default. The comments are the manual's reference of keys, and what `noiseinj keys` prints:
# a line with ## starts a section, and the comment above a key says what it means.
defaults:
  - optional registered: keys  # of augmentations that this file does not name
  - _self_
  - teacher: sign
  - data: synthetic
  - experiment: null
  - override hydra/job_logging: none

## What is compared

# The methods to compare. `none` is the plain model, without any perturbation. The others are `noise`, `dropout`,
# `inverted_dropout`, `input_dropout`, `feature_noise`, `half_noise`, `noise_dropout`, `class_noise`, `shift`, `flip`,
# `layer_noise`, `layer_dropout`, and any entry of `custom`.
methods: [none, noise, dropout]
noise:
  # The standard deviation of Gaussian noise on the inputs. Like every strength, it can be `tuned`.
  std: 0.5
  # Its distribution: `gaussian`, `laplace`, `uniform` or `rademacher`.
  distribution: gaussian
dropout:
  # The probability of setting a pre-activation to 0, without rescaling the others, as in the paper. Below 1.
  rate: 0.3
inverted_dropout:
  # The probability of dropping a feature. The others are rescaled, as by `torch.nn.Dropout`.
  rate: 0.3
input_dropout:
  # The probability of dropping an input. The others are rescaled.
  rate: 0.2
feature_noise:
  # The standard deviation of Gaussian noise on the features.
  std: tuned
half_noise:
  # The standard deviation of input noise that about half of the copies get. The others stay clean.
  std: tuned
noise_dropout:
  # The standard deviation of input noise, which `dropout` then follows.
  std: tuned
  # The rate of that dropout. It cannot be `tuned`, so list its candidates.
  rate: 0.2
class_noise:
  # The size of Gaussian noise on the features, in units of their scatter within the classes.
  std: tuned
shift:
  # Each image moves by up to this many pixels in each direction. Its edge fills the gap.
  pixels: tuned
flip:
  # The probability of mirroring an image from left to right.
  probability: tuned
layer_noise:
  # The standard deviation of Gaussian noise on the outputs of `layer`, relative to their root mean square.
  std: tuned
layer_dropout:
  # The probability of dropping an output of `layer`, as by `torch.nn.Dropout`.
  rate: tuned
# Where those two act in the network: a name from its `named_modules()`, or a pattern such as `blocks.*.mlp`. Each entry
# of a list is tried on its own.
layer: null
# How many perturbed copies of each sample are trained on. At most a million, or `inf` for the limit of infinitely many.
copies: 20
# A prediction is the mean over this many perturbed copies of the test input. 0 takes the clean input, and `inf` the
# exact mean. Any other number is at most a million.
test_copies: 0
# The weight λ of the penalty ½λ‖w‖² on the readout, or `tuned`. 0 gives the solution of least norm.
ridge: 1e-3
# What is trained on: real copies (`augmented`), or one of the paper's two stand-ins for them, `gaussian` and `limiting`.
formulation: augmented
# The score that tunes, ranks and is plotted. `error` is the share of wrong classes, or the mean squared error. For
# classes there are also `balanced_error`, `auc` and `log_loss`, and for values `r2` and `mae`.
metric: error
# The standard deviation of Gaussian noise on the test inputs.
test_std: 0
# The entries of `custom` that corrupt the test inputs. Each gets a comparison of its own.
corruptions: []
# Augmentations of your own, by name. Each has a `_target_`, and may have one parameter under `_tune_` or `_sweep_`.
custom: {}

## The model

# The frozen feature map: `random` is σ(xF + b), `identity` is a linear model on the inputs, `pretrained` is an encoder
# from the Hugging Face hub, and `network` is your own.
features: random
# The function σ of random features: `relu`, `sign`, `step`, `tanh`, `erf`, `sigmoid`, `softplus`, `gelu`, `silu` or
# `identity`; or any importable function, by its dotted name.
activation: relu
# The distribution of the entries of F: `gaussian` or `uniform`.
feature_matrix: gaussian
# The standard deviation of the Gaussian bias b. The paper has none.
bias_std: 0
# The number of frozen random layers, which all have the same width. The method `dropout` acts at each.
depth: 1
# The number of random features over the number of training samples, k/n.
features_per_sample: lin:0.2:3:15
# The number of random features itself, which replaces `features_per_sample`. Without either, real data gets 500.
num_features: null
# What training minimises: `squared`, or for classes `logistic`.
loss: squared
# Whether the features train too. `[false,true]` compares both ways.
train_features: false
pretrained:
  # For `features=pretrained`: the encoder's name on the Hugging Face hub, or its folder.
  name: null
  # The side in pixels to which that encoder resizes images. null is its own.
  image_size: null
network:
  # For `features=network`: the dotted name of the class or function that makes your network. Give its arguments as
  # `+network.depth=18`.
  _target_: null

## Synthetic data

# The number of inputs, p.
input_dim: 300
# The number of training samples over the number of inputs, n/p.
samples_per_dim: 2
# The number of test samples in each trial.
test_samples: 4000
inputs:
  # The largest variance of an input over the smallest. The variances fall in equal ratios, and have the mean 1.
  spread: 1
  # The variance of input i is proportional to i to the minus this power.
  power: 0
  # An input's share of the teacher's signal is proportional to its variance to this power. At 0 all inputs tell equally
  # much about the label, and at 2 mainly those of large variance do.
  alignment: 1
mixture:
  # For `data=mixture`: the number of Gaussian classes.
  classes: 4
  # The length of each class's mean, which points in a random direction. The inputs have the variance 1 about it.
  separation: 2

## Reading your own data

data:
  # The file with the data, or a folder of images.
  path: null
  # The column to predict, by its name or its position from 1. For NPY and IDX files, the file of the labels.
  target: null
  # For a folder of images: the table of their labels. null is the only table in the folder.
  labels: null
  # `classification`, `regression`, or `auto` to decide by the target.
  task: auto
  # What separates the cells: one character, or `comma`, `semicolon`, `tab`, `pipe`, or `space` for any run of spaces and
  # tabs. null finds it.
  delimiter: null
  # The decimal mark, `point` or `comma`. null finds it.
  decimal: null
  # The encoding of a text file, such as `cp1252` or `utf-16`.
  encoding: utf-8-sig
  # Whether the first row names the columns. Set it where that row misleads.
  header: null
  # The name of a spreadsheet's sheet. null is the first visible one that has the target.
  sheet: null
  # How to read a date such as 03/04/2024: `day_first` or `month_first`.
  date_order: null
  # `true` if quoted cells hold line breaks, and `false` if every line is a row. null finds out.
  multiline: null
  # The columns to leave out.
  drop: []
  # The columns to read as categories, exactly as they are spelled.
  categorical: []
  # The columns to keep as numbers, even if they look like IDs or row counters.
  numeric: []
  # The columns of free text. Each becomes a bag of words, unless a network reads it.
  text: []
  # What a missing input leads to: `impute` takes the training part's average, `error` stops, and `drop` leaves the row out.
  missing: impute
  # Further marks of a missing value, such as `-999`.
  missing_values: []
  # `each` gives every column of numbers the variance 1. `shared` gives them one scale, for columns of one unit. `center`
  # only subtracts their means. `none` leaves them as they are. For arrays the default is null, which is `each` for a
  # matrix, unless it is sparse or a network reads it, and else `none`. For images it is `none`.
  scaling: each
  # For a folder of images: they are scaled and cropped to this side in pixels. Without it, mixed or large sizes get
  # their median, up to 224.
  image_size: null

  ## Splitting your own data

  # The share of the samples that each trial tests on.
  test_fraction: 0.25
  # A file or a folder with a test part of your own.
  test_path: null
  # Whether both parts get the same share of each class.
  stratify: true
  # `random` takes the rows for independent. `ordered` says that they are in the order of time, and tests on the last
  # ones. `auto` splits by dates or patients, and else at random; it stops and asks if related rows would mislead that.
  split: auto
  # `auto` keeps repeated samples on one side of every split. `same_inputs` adds the rows that have the same inputs but
  # targets of their own. `independent` takes every row for a sample of its own.
  repeats: auto
  # A column of groups, such as patients. Each group stays on one side of every split.
  group: null
  # A column of times. The latest rows are then the test part.
  time: null
  # Each trial uses a random subsample of this many rows, in which the classes keep their shares. It is then split into
  # a training and a test part, unless you have given a test part of your own.
  max_rows: null
  # The most rows that a trial tests on.
  max_test_rows: null
# How many of each trial's training rows are used. null is all of them. The test part stays the same.
train_samples: null
# How many samples of each class a trial trains on. Without a test part of your own, it tests on all the others.
shots: null
# The share of the training labels that get another class. For values, the size of Gaussian noise on them, relative to
# their standard deviation. Test labels stay clean.
label_noise: 0
# `balanced` gives every class the same total weight in the fits.
class_weight: null

## Tuning by cross-validation

tuning:
  # The candidates for a `tuned` standard deviation. Images have a list of weaker noise.
  std: [0, 0.1, 0.25, 0.5, 1, 2]
  # Whether those for `feature_noise` are multiples of the features' standard deviation, rounded to a power of 2. That
  # holds for a linear model and for a network.
  relative_std: false
  # The candidates for a `tuned` rate of dropout.
  rate: [0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9]
  # The candidates for `shift.pixels`.
  pixels: [0, 1, 2]
  # The candidates for `flip.probability`.
  probability: [0, 0.5]
  # The candidates for a `tuned` ridge. `auto` is `log:1e-4:100:13` times the median variance of the features.
  ridge: auto
  # Whether the search goes on beyond that list if the best ridge lies at one of its ends.
  extend_ridge: true
  # How one sample is left out: `exact`, the quicker `rank_one`, or `auto` for the quicker form wherever it is accurate.
  leave_one_out: auto
  # A number of folds, to use in place of leaving one sample out.
  folds: null
  # The search ends once this many strengths in a row were worse. null tries them all.
  patience: 2
  # The precision of the copies during tuning: `float32` or `float64`. With `float32`, least squares on more than 20
  # copied rows for each feature is also tuned on just that many, or on the limit of infinitely many if that is quicker.
  dtype: float32

## Training

# `closed_form`, which uses L-BFGS where there is no closed form. On synthetic data also `sgd`, which trains on the same
# copies, or on fresh ones at `copies=inf`.
solver: closed_form
sgd:
  # The number of steps, at most 1e9. null doubles them until the objective changes by less than 0.1%.
  steps: null
  # The number of copies in a batch.
  batch_size: 256
  # The learning rate. null takes a stable one from the data.
  lr: null
  # The momentum, below 1.
  momentum: 0.9
  # Whether a running average of the weights is scored, rather than the last weights.
  average: true
trainer:
  # Where the features train too: the number of steps of Adam, at most 1e9. null is 30 epochs, and at least 500 steps.
  steps: null
  # The number of samples in a batch.
  batch_size: 64
  # The first learning rate. null is 0.01 for a random layer, and 0.001 for a network.
  lr: null
  # The candidates for λ in the penalty ½λ‖weights‖², which takes the place of `ridge`. It spares biases and the scales
  # of normalisation layers.
  weight_decay: [0, 1e-4, 1e-3, 1e-2, 1e-1]
  # The precision of that training: `float32` or `float64`.
  dtype: float32
# The precision of the features and their products: `float64` or `float32`.
dtype: float64
# `cpu`, `cuda`, `cuda:N`, or `auto` for a CUDA device if there is one. Apple's MPS has no float64, and is not used.
device: auto

## The run

# How often the experiment is repeated, each time with another split or draw of the data. At most a million. 0 gives
# the theory alone.
trials: 20
# It fixes the data, the random features and the copies. A CPU and a GPU draw the same data and features, but other copies.
seed: 0
# The run's folder. A run that is there already is continued. null is `runs/DATA-HASH`, the same for the same command.
out: null
# The number of processes that share the trials.
shards: 1
# Which of those processes this one is, counted from 0.
shard: 0
# Named groups of settings in one run, as the paper's figures have. Each fills in the keys that the top level leaves
# null. `panels=null` switches an experiment's panels off.
panels: {}

## Reports

# What tables and figures call the data. null is the name of its file.
name: null
# `screen`, or `paper` for figures that go into print.
style: screen
# The key along the x axis: `level` for the strength, or a key for a size, the copies, the ridge, the inputs or the label
# noise. null is the one with the most values.
x_axis: null
# Whether the methods are ranked, with a sentence on which of them wins.
verdict: false
# On real data, `likely` recommends a method only if it is likely to beat the plain model. `best` recommends whichever
# cross-validates best, however small its lead.
recommend: likely
# A ranking says how many copies each method needs. With null, that is enough copies to get 90% of the gain of infinitely
# many. With a number such as 0.01, it is enough to come within that share of their error.
copies_margin: null
# The number of cells along each side of the theory's two maps, from 2 to 200, or 0 for no maps. null is 15 if
# `map_axes` is set, and else 0.
maps: null
# The two numeric keys of the winner map, other than strengths. Each axis spans a usual range for its key, widened to the
# run's own values. null is `[features_per_sample,samples_per_dim]`.
map_axes: null
# What a sweeper such as Optuna gets: the `test` score, or the score that cross-validation has `estimated`.
objective: test
# Whether to measure and predict the bias and the variance, which takes a second fit. Only for synthetic data.
bias_variance: false
# Whether to check at each point that the model's outputs are as Gaussian as the theory assumes.
equivalence: false
# Whether a run on real data measures its score against the number of samples and of copies, and forecasts its error
# with more samples.
learning_curves: true
# How many of the trials measure those curves. null is all of them, with which the curves end at the table's scores.
curve_trials: null
# Whether a run on real data also scores a constant, a linear model and boosted trees, or on embeddings scikit-learn's
# probes. It is false for arrays and images.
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
    template: |
      Will noise injection or dropout help my model, how much of it, and what will the error be?

      noiseinj trains a linear readout on frozen features of perturbed copies of the samples. It compares
      each method with the plain model, and shows the error that theory predicts beside the measured one.

      Usage
        noiseinj [KEY=VALUE ...]       one run
        noiseinj -m KEY=A,B ...        a sweep: a run for each value, and one merged result
        noiseinj report FOLDER ...     redraw the reports of a run or a sweep, or compare several
        noiseinj predict MODEL DATA    predict new samples with the model that a run saved
        noiseinj keys [WORD]           explain every key, or those that mention a word

      Examples
        noiseinj                                                      the paper's setting
        noiseinj experiment=verdict                                   the same, with every method tuned
        noiseinj data=diabetes                                        a table that comes with scikit-learn
        noiseinj data=table data.path=houses.csv data.target=price    a table of your own
        noiseinj data=images data.path=photos                         a folder for each class of images
        noiseinj -m activation=relu,tanh teacher.flip_prob=0,0.1 trials=5 style=paper out=runs/sweep

      The main keys, with their defaults
        data=synthetic                 or mixture, table, arrays, images, digits, diabetes, breast_cancer
        data.path, data.target         your file, and the column to predict
        methods=[none,noise,dropout]   none is the plain model; also input_dropout, shift, flip and others
        noise.std=0.5                  the strength of the noise on the inputs
        dropout.rate=0.3               the strength of the dropout
        ridge=1e-3                     the penalty on the readout's weights
        copies=20                      perturbed copies of each sample, or inf
        features=random                or identity, pretrained, network
        activation=relu                of the random features
        num_features=null              their number; or set features_per_sample
        loss=squared                   or logistic
        train_features=false           [false,true] checks whether the result holds when the features train
        trials=20                      repetitions; 0 gives the theory alone
        out=null                       the run's folder; by default one under runs/
        style=screen                   or paper, for the figures

      Set a strength or the ridge to "tuned" to let the run choose it. On real data that is the default.
      Most of these keys also take a list, as in 'copies=[4,20]', or a grid, as in ridge=log:1e-4:1:5.

      To list all keys with their meanings, run: noiseinj keys
      For Hydra's own flags, run: noiseinj --hydra-help
