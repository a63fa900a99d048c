problem:
  name: quadratic
  dim: 4
  mu: 1.0
  coupling: 0.5
  radius: 1.0
  offset: 0.5
  noise: 1.0
  heterogeneity: 0.5
  curvature: 0.0
algorithm:
  name: adam
  beta1: 0.5
  beta2: 0.999
  eps: 1.0e-08
data:
  name: digits
  root: null
  form: rows
  normalize: null
  sparse: null
  max_gb: null
  partition: iid
  alpha: 0.5
  test_fraction: 0.2
  split_seed: 0
  path: null
  test_path: null
  label: null
  positive: null
  features: null
  drop: null
  group: null
  site: null
  format: null
  delimiter: null
  decimal: point
  encoding: utf-8-sig
  skip_rows: 0
  header: true
topology:
  name: ring
  path: null
  degree: null
schedule:
  name: fixed
  alpha: 0.0
  beta: 0.0
compression:
  name: none
  fraction: null
  step: null
workers: 4
samples_per_worker: 4
rounds: 4
local_steps: 2
batch_size: 1
lr: 0.01
lr_dual: null
correction: none
participation: 1.0
perturb: per_worker
seed: 0
replicates:
  datasets: 1
  seeds: 1
dtype: float64
average: true
risks: auto
solver:
  steps: 200
eval_every: 4
shadow: auto
allreduce: auto
device: cpu
engine: auto
threads: null
memory_gb: null
timeout: 300.0
checkpoints: true
checkpoint_every: null
checkpoint_seconds: 120.0
out: null
