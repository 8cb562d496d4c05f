model:
  class_path: lit_rl.DQN
  init_args:
    env: CartPole-v1
    total_steps: 30_000
    hidden_sizes: [64, 64]
    learning_rate: 1e-3
    batch_size: 64
    learning_starts: 1_000
    train_freq: 1
    gradient_steps: 1
    target_update_interval: 150
    exploration_fraction: 0.2
    exploration_final_eps: 0.05
    eval_interval: 2_000
    eval_episodes: 20
    eval_num_envs: 20
