# Needs the `envs` extra. docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: ale_py:ALE/Pong-v5
    env_kwargs: {obs_type: grayscale, repeat_action_probability: 0}
    wrappers:
      - class_path: lit_rl.envs.wrappers.CropRows  # to the field, without the score
        init_args: {start: 34, stop: 194}
      - class_path: gymnasium.wrappers.ResizeObservation
        init_args: {shape: [42, 42]}
    normalize_observations: true
    total_steps: 4_000_000
    stop_at_return: 18
    num_envs: 8
    encoder: conv
    hidden_sizes: []
    shared_trunk: true
    recurrent: true
    lstm_size: 128
    n_steps: 10
    gae_lambda: 0.95
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-5}}
    learning_rate: 1e-3
    max_grad_norm: 0.5
    eval_interval: 400_000
    eval_episodes: 8
    # The rest is the algorithm's classic form.
    normalize_rewards: false
trainer:
  strategy: hogwild
  devices: 2
