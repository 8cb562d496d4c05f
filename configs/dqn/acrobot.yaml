# Measured over 100 fresh episodes: mean return -77.0 to -73.7, on 3 seeds.
model:
  class_path: lit_rl.DQN
  init_args:
    env: Acrobot-v1
    total_steps: 100_000
    hidden_sizes: [256, 256]
    loss: huber
    learning_rate: 1e-3
    lr_schedule: linear
    batch_size: 128
    train_freq: 4
    gradient_steps: 3
    n_steps: 5
    target_update_interval: 50
    exploration_fraction: 0.05
    exploration_final_eps: 0.02
    # Single episodes vary by 15 steps and more, so it takes many to tell checkpoints apart.
    eval_interval: 5_000
    eval_episodes: 150
    eval_num_envs: 50
    # The rest is the algorithm's classic form.
    gamma: 0.99
    normalize_observations: false
    normalize_rewards: false
    max_grad_norm: 10.0
    exploration_persistence: 1
    double: false
    dueling: false
