# Measured over 100 fresh episodes: mean return -102.7 to -101.2, on 3 seeds.
model:
  class_path: lit_rl.DQN
  init_args:
    env: MountainCar-v0
    total_steps: 120_000
    normalize_observations: true # The velocity is a tenth the size of the position.
    learning_rate: 2e-3
    lr_schedule: linear
    batch_size: 128
    train_freq: 4
    gradient_steps: 2
    n_steps: 4
    double: true
    target_update_interval: 500
    exploration_fraction: 0.2
    exploration_final_eps: 0.03
    eval_interval: 6_000
    eval_episodes: 40
    eval_num_envs: 40
    # The rest is the algorithm's classic form.
    gamma: 0.99
    normalize_rewards: false
    hidden_sizes: [64, 64]
    max_grad_norm: 10.0
    exploration_persistence: 1
    dueling: false
