# docs/results.md has the scores.
model:
  class_path: lit_rl.PPO
  init_args:
    env: CartPole-v1
    total_steps: 99_840 # 390 rollouts
    num_envs: 8
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    gamma: 0.98
    gae_lambda: 0.8
    ent_coef: 0.0 # With the defaults of these three, such short rollouts solve it on only half of the seeds.
    normalize_observations: false
    normalize_rewards: false
    clip_range_final: 0.0
    eval_episodes: 16
    eval_num_envs: 16
