# @package _global_
# A linear probe of DINOv2-small on few images, scored on clean and on noisy ones. It needs data.path.
defaults:
  - override /data: images
data: {max_rows: 200, max_test_rows: 2000}
features: pretrained
pretrained: {name: facebook/dinov2-small, image_size: 56}
methods: [none, noise, half_noise, shift]
noise: {std: 0.2}
half_noise: {std: 0.2}
shift: {pixels: 1}
copies: 6
test_std: [0, 0.2]
trials: 5
learning_curves: false
