name: sign
# For `teacher=function`: the function's dotted name, such as `torch.tanh`.
function: null
# For classes: the share of the labels that are flipped, below 0.5.
flip_prob: 0.0
# For values: the standard deviation of Gaussian noise on the labels.
noise_std: 0.0
