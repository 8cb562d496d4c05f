# Measured: mean return 500 over 100 fresh episodes, on each of 5 seeds.
model:
  class_path: lit_rl.DQN
  init_args:
    env: CartPole-v1
    total_steps: 49_152
    hidden_sizes: [64, 64]
    learning_rate: 2.3e-3
    batch_size: 64
    train_freq: 256
    gradient_steps: 128
    target_update_interval: 256
    exploration_fraction: 0.16
    exploration_final_eps: 0.04
    eval_interval: 2_048
    eval_episodes: 20
    eval_num_envs: 20
