# Needs the `envs` extra. Measured over 100 fresh episodes: mean return 183.1 to 244.5, on 3 seeds.
model:
  class_path: lit_rl.DQN
  init_args:
    env: LunarLander-v3
    total_steps: 100_000
    gamma: 0.995 # With 0.99 it settles for hovering.
    normalize_observations: true
    hidden_sizes: [128, 128]
    double: true
    dueling: true
    loss: huber
    learning_rate: 1e-3
    lr_schedule: linear
    batch_size: 128
    train_freq: 2
    gradient_steps: 3
    n_steps: 4
    target_update_interval: 100
    exploration_fraction: 0.12
    exploration_final_eps: 0.05
    eval_episodes: 30
    eval_num_envs: 30
    # The rest is the algorithm's classic form.
    normalize_rewards: false
    max_grad_norm: 10.0
    exploration_persistence: 1
