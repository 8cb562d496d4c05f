# The classic form of DDPG. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: Pendulum-v1
    normalize_observations: false
    normalize_rewards: false
    hidden_sizes: [64, 64]
    learning_rate: 1e-3
    lr_schedule: constant
    batch_size: 64
    exploration_persistence: 1
    tau: 0.005
    inverting_gradients: false
    noise_scale: 0.2
