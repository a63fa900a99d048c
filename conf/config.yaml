# The schema supplies each setting's type and general default. Groups are applied after it, so
# that a problem can set the rate, rounds and batch size that suit it.
defaults:
  - distsgda_schema
  - _self_
  - data: digits
  - topology: complete
  - schedule: fixed
  - algorithm: sgda
  - optimizer: sgd
  - optimizer_dual: same
  - compression: none
  - problem: auc
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # A run names its own folder from its identity, so that ranks and restarts agree on it.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  job:
    chdir: false
  help:
    app_name: distsgda train
    template: |
      Train a minimax problem on many workers, beside a shadow run on neighbouring data.

        distsgda train problem=auc data=w5a topology=ring workers=16 local_steps=10
        torchrun --standalone --nproc-per-node 8 -m distsgda train problem=gan data=mnist

      Groups (group=option):

      $APP_CONFIG_GROUPS
      Settings (key=value):

      $CONFIG
      --cfg job prints the composed settings, and --hydra-help lists Hydra's own flags.
