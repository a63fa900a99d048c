# The rate is multiplied by gamma every step_size rounds.
name: step
step_size: 30
gamma: 0.1
