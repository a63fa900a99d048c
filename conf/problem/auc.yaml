# @package _global_
problem:
  name: auc
  radius: null  # R projects onto |w|, |a|, |b| <= R and |alpha| <= 2R

lr: null  # chosen from the data: 0.1 on rows of length 1
rounds: 200
local_steps: 10
batch_size: 1
