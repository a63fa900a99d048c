name: alternating
dual_steps: 1  # y's steps for each of x's
