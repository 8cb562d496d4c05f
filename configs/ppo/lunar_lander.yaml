# Needs the `envs` extra. docs/results.md has the scores.
model:
  class_path: lit_rl.PPO
  init_args:
    env: LunarLander-v3
    total_steps: 491_520 # 60 rollouts
    num_envs: 16
    n_steps: 512
    batch_size: 256
    n_epochs: 6
    gamma: 0.999
    gae_lambda: 0.98
    ent_coef: 0.01
    eval_episodes: 32
