# The defaults solve this task. docs/defaults.md has the scores.
model:
  class_path: lit_rl.DQN
  init_args:
    env: CartPole-v1
    total_steps: 50_000
