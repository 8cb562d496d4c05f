# The classic form of A2C. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.A2C
  init_args:
    env: CartPole-v1
    normalize_observations: false
    normalize_rewards: false
    lr_schedule: constant
