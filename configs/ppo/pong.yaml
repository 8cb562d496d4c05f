# Needs the `envs` extra. It plays ALE's vector form, which preprocesses and stacks the frames. It has no measured score.
model:
  class_path: lit_rl.PPO
  init_args:
    env: ale_py:ALE/Pong-v5
    vectorize: true
    env_kwargs: {reward_clipping: false} # so that the game's own score is reported
    clip_rewards: 1
    total_steps: 10_000_000
    num_envs: 8
    encoder:
      class_path: lit_rl.nn.ConvEncoder
      init_args: {channels: [32, 64, 64], kernels: [8, 4, 3], strides: [4, 2, 1], padded: false}
    hidden_sizes: [512]
    activation: relu
    shared_trunk: true
    batch_size: 256
    n_epochs: 4
    gamma: 0.99
    learning_rate: 2.5e-4
    clip_range: 0.1
    ent_coef: 0.01
    eval_max_steps: 27_000
