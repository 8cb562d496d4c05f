# `wandb sweep sweeps/ppo_cartpole.yaml`, and then the `wandb agent` command that it prints, both from the checkout.
# Each parameter is an option of scripts/train.py, without its dashes.
program: scripts/train.py
method: bayes
run_cap: 30
metric:
  name: eval/return
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=configs/ppo/cartpole.yaml
  - ${args}
parameters:
  model.total_steps:
    value: 20_000
  model.learning_rate:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.003
  model.n_epochs:
    distribution: int_uniform
    min: 4
    max: 20
  model.hidden_sizes:
    values: [[32], [64, 64]]
  model.normalize_observations:
    values: [true, false]
  model.max_grad_norm:
    values: [0.5, null]
