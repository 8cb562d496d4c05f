# The classic form of PDQN. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.PDQN
  init_args:
    env: lit_rl/Moving-v0
    normalize_observations: false
    normalize_rewards: false
    hidden_sizes: [64, 64]
    learning_rate: 1e-3
    lr_schedule: constant
    batch_size: 64
    exploration_persistence: 1
    tau: 0.005
    noise_scale: 0.2
    exploration_final_eps: 0.05
    cut_returns: false
