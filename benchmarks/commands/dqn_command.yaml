# A tuned classic form, which the peers can run too. speed.py times the whole command.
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
    gamma: 0.99
    normalize_observations: false
    normalize_rewards: false
    lr_schedule: constant
    max_grad_norm: 10.0
    n_steps: 1
    exploration_persistence: 1
    double: false
    dueling: false
    learning_starts: 1_000
