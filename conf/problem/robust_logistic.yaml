# @package _global_
problem:
  name: robust_logistic
  epsilon: 0.02  # how far the adversary may move a row, after normalisation
  norm: l2  # or linf
  decay: 1.0e-4

lr: null  # chosen from the data: 1.0 on rows of length 1
lr_dual: 0.01
rounds: 200
local_steps: 10
batch_size: 8
