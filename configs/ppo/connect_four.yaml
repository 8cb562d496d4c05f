# Needs the `games` extra. docs/simulators.md has the scores.
model:
  class_path: lit_rl.PPO
  init_args:
    env: pettingzoo.classic.connect_four.connect_four:raw_env # The wrappers of `env` only check moves, and are slow.
    eval_env_kwargs: {opponent: "lit_rl.tasks.opponents:connect_four_lookahead"}
    total_steps: 2_200_000
    num_envs: 32
    n_steps: 128
    batch_size: 512
    n_epochs: 4
    learning_rate: 4e-3
    encoder:
      class_path: lit_rl.nn.ConvEncoder
      init_args: {channels: [96], kernels: [4], strides: [1], padded: false} # Each window can hold a line.
    hidden_sizes: [128]
    activation: relu
    shared_trunk: true
    gamma: 0.85
    gae_lambda: 0.4
    # With less variety, self-play narrows to a few openings, and the agent misses threats everywhere else.
    ent_coef: 0.3
    self_play: {pool_size: 4, randomness: 0.25}
    eval_episodes: 200
    eval_num_envs: 20
