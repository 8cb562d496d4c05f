# Needs the `games` extra. docs/simulators.md has the scores.
model:
  class_path: lit_rl.PPO
  init_args:
    env: pettingzoo.classic.connect_four.connect_four:raw_env # The wrappers of `env` only check moves, and are slow.
    eval_env_kwargs: {opponent: "lit_rl.tasks.opponents:connect_four_lookahead"}
    total_steps: 1_000_000
    num_envs: 32
    n_steps: 64
    batch_size: 256
    n_epochs: 2
    encoder:
      class_path: lit_rl.nn.ConvEncoder
      init_args: {channels: [96], kernels: [4], strides: [1], padded: false} # Each window can hold a line.
    hidden_sizes: [128]
    activation: relu
    shared_trunk: true
    gamma: 0.95
    gae_lambda: 0.8
    ent_coef: 0.03
    eval_episodes: 200
    eval_num_envs: 20
