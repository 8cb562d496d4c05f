# The classic form of REINFORCE. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.REINFORCE
  init_args:
    env: CartPole-v1
    normalize_observations: false
    normalize_rewards: false
    lr_schedule: constant
