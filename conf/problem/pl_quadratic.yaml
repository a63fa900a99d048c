# @package _global_
problem:
  name: pl_quadratic
  dim: 4
  mu: 1.0
  coupling: 0.5
  wiggle: 0.5
  radius: 1.0
  offset: 0.25
  noise: 0.5
  heterogeneity: 0.25
  curvature: 0.0

samples_per_worker: 100
rounds: 200
local_steps: 5
batch_size: 1
lr: null  # 0.01, or less where a large mu, coupling or curvature needs it
