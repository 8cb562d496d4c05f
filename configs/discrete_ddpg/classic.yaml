# The classic form of DiscreteDDPG. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.DiscreteDDPG
  init_args:
    env: CartPole-v1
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
    exploration_final_eps: 0.05
    cut_returns: false
    gamma: 0.99
    train_freq: 1
    n_steps: 1
    barrier_coef: 0.03
