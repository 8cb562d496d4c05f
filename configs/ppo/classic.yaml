# The classic form of PPO. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.PPO
  init_args:
    env: CartPole-v1
    gamma: 0.99
    normalize_observations: false
    normalize_rewards: false
    learning_rate: 3e-4
    lr_schedule: constant
    ent_coef: 0.0
    ent_coef_final: null
    batch_size: 64
    n_steps: 2_048
