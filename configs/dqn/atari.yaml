# Needs the `envs` extra, and 7 GB for replay. The network is that of Mnih et al. 2015. The preprocessing is the default
# of Gymnasium's AtariPreprocessing on ALE's v5 games: sticky actions and whole games, as Machado et al. 2018 recommend,
# with up to 30 no-ops at the start and each game's minimal action set. Mnih et al. had no sticky actions, and ended
# training episodes at each lost life, so their scores are not comparable.
# Set --model.env for another game. It has run for 12,000 steps, and has no measured score.
model:
  class_path: lit_rl.DQN
  init_args:
    env: ale_py:ALE/Pong-v5
    env_kwargs: {frameskip: 1, repeat_action_probability: 0.25}  # The wrapper skips frames itself.
    wrappers:
      - class_path: gymnasium.wrappers.AtariPreprocessing  # no-ops, 4 frames a step, their maximum, 84x84 in grey
    frame_stack: 4
    clip_rewards: 1
    total_steps: 10_000_000
    encoder: {class_path: lit_rl.nn.ConvEncoder, init_args: {channels: [32, 64, 64], kernels: [8, 4, 3], strides: [4, 2, 1], padded: false}}
    hidden_sizes: [512]
    loss: huber
    learning_rate: 1e-4
    learning_starts: 80_000
    batch_size: 32
    target_update_interval: 1_000
    exploration_fraction: 0.1
    exploration_final_eps: 0.01
    eval_interval: 250_000
    eval_max_steps: 27_000
    # The rest is the algorithm's classic form.
    gamma: 0.99
    normalize_observations: false
    lr_schedule: constant
    max_grad_norm: 10.0
    n_steps: 1
    exploration_persistence: 1
    double: false
    dueling: false
