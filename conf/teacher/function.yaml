name: function
function: null  # its dotted name, such as torch.tanh
flip_prob: 0.0
noise_std: 0.0
