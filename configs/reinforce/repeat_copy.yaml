# docs/results.md has the scores.
model:
  class_path: lit_rl.REINFORCE
  init_args:
    env: lit_rl/RepeatCopy-v0
    total_steps: 20_000_000
    stop_at_return: 75
    num_envs: 128
    gamma: 1.0
    encoder: embedding
    hidden_sizes: []
    recurrent: true
    lstm_size: 16
    ent_coef: 0.25
    learning_rate: 0.01
    max_grad_norm: 1.0
    eval_interval: 100_000
    eval_episodes: 100
    # The rest is the algorithm's classic form.
    normalize_rewards: false
    lr_schedule: constant
