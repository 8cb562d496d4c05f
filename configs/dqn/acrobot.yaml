model:
  class_path: lit_rl.DQN
  init_args:
    env: Acrobot-v1
    total_steps: 100_000
    gamma: 0.98
    normalize_observations: true
    hidden_sizes: [128, 128]
    dueling: true
    loss: huber
    learning_rate: 2e-3
    lr_schedule: linear
    batch_size: 128
    train_freq: 4
    gradient_steps: 3
    n_steps: 5
    target_update_interval: 200
    exploration_fraction: 0.1
    exploration_final_eps: 0.03
    eval_episodes: 100
    eval_num_envs: 50
