# docs/results.md has the scores.
model:
  class_path: lit_rl.REINFORCE
  init_args:
    env: lit_rl/Reverse-v0
    total_steps: 20_000_000
    stop_at_return: 25
    num_envs: 128
    gamma: 1.0
    encoder: embedding
    hidden_sizes: []
    recurrent: true
    lstm_size: 16
    ent_coef: 0.08
    learning_rate: 0.02
    max_grad_norm: 1.0
    eval_interval: 100_000
    eval_episodes: 100
    # Short tapes can be learned by heart, which is a dead end. These make it easier to walk back along the tape.
    env_kwargs: {level: 3}
    observe_action: true
    bptt_steps: 1
    optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 0.2}}
    compile: false  # Tracing an LSTM step by step would take longer than this whole run.
    # The rest is the algorithm's classic form.
    normalize_rewards: false
    lr_schedule: constant
