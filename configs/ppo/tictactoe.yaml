# Needs the `games` extra. docs/simulators.md has the scores.
model:
  class_path: lit_rl.PPO
  init_args:
    env: pettingzoo.classic.tictactoe.tictactoe:raw_env # The wrappers of `env` only check moves, and are slow.
    eval_env_kwargs: {opponent: "lit_rl.tasks.opponents:perfect_tictactoe"}
    total_steps: 500_000
    num_envs: 32
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    hidden_sizes: [128, 128]
    activation: relu
    learning_rate: 2e-3
    gae_lambda: 0.6
    ent_coef: 0.3
    ent_coef_final: 0.05
    self_play: {randomness: 0.35, interval: 20_000}
    eval_episodes: 200
    eval_num_envs: 20
