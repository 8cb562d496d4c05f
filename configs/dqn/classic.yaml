# The classic form of DQN. Set --model.env and --model.total_steps for your own task.
model:
  class_path: lit_rl.DQN
  init_args:
    env: CartPole-v1
    gamma: 0.99
    normalize_observations: false
    normalize_rewards: false
    hidden_sizes: [64, 64]
    learning_rate: 1e-3
    lr_schedule: constant
    max_grad_norm: 10.0
    batch_size: 64
    train_freq: 1
    n_steps: 1
    exploration_persistence: 1
    exploration_final_eps: 0.05
    double: false
    dueling: false
    cut_returns: false
