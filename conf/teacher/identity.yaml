name: identity
function: null
flip_prob: 0.0
noise_std: 0.0
