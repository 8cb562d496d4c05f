"""`lit-rl play`."""

import secrets
from contextlib import closing
from typing import Any

import gymnasium as gym

from lit_rl.cli.arguments import number
from lit_rl.cli.evaluate import load_run, run_parser
from lit_rl.cli.human_player import play_against
from lit_rl.cli.wordle_helper import suggest
from lit_rl.core.trainer.reporting import format_return
from lit_rl.deploy.playback import Playback, rendering_env
from lit_rl.deploy.policy import Policy
from lit_rl.envs import hooks
from lit_rl.graph.processor import limit_threads
from lit_rl.tasks.wordle.games import WordleEnv
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, env_seeds, seed_for


def play(args: list[str]) -> None:
    """Watch a trained policy, play a game for two against it, or have it suggest guesses for Wordle."""
    parser = run_parser(play, args)
    parser.add_argument("--episodes", type=number, default=3, help="how many to play (default: 3)")
    parser.add_argument("--seed", type=number, help="picks the episodes (default: new ones each time)")
    parser.add_argument("--text", action="store_true", help="print each step, in place of opening a window")
    parser.add_argument("--watch", action="store_true", help="a game for two: watch, in place of playing")
    parser.add_argument("--suggest", action="store_true", help="Wordle: suggest guesses, from colours that you type")
    options = parser.parse_args(args)
    episodes = checks.count("--episodes", options.episodes)
    chosen = secrets.randbits(32) if options.seed is None else checks.count("--seed", options.seed, minimum=0)
    (seed,) = env_seeds(seed_for(chosen, Stream.TEST_ENVS), 1)

    policy = Policy(load_run(options)[1])
    with limit_threads(1):
        if options.suggest:
            with closing(policy.module.make_env()) as env:
                if not isinstance(env.unwrapped, WordleEnv):
                    raise ConfigError("--suggest is for runs on lit_rl/Wordle-v0.")
                return suggest(policy, env.unwrapped.task)
        if policy.module.make_env.is_game and not options.watch:
            with closing(rendering_env(policy.module, ["ansi"])) as env:
                return play_against(Playback(policy, env), seed, episodes)
        try:
            with closing(_watched_env(policy, options.text)) as env:
                hooks.set_evaluation(env, seed, 2**32)  # As one copy of very many, its episodes vary with the seed.
                playback = Playback(policy, env)
                for episode in range(1, episodes + 1):
                    _show(playback, seed if episode == 1 else None, f"Episode {episode}")
        except gym.error.DependencyNotInstalled as error:
            raise ConfigError(f"{error}, or use --text.") from error


def _watched_env(policy: Policy, text: bool) -> gym.Env:
    """`rgb_array` is preferred to `human`, because the environment's wrappers may need the frames."""
    env = rendering_env(policy.module, ["ansi"] if text else ["ansi", "rgb_array", "human"])
    if text or env.render_mode != "rgb_array":
        return env
    env.metadata = {"render_fps": 30} | env.metadata
    return gym.wrappers.HumanRendering(env)


def _show(playback: Playback, seed: int | None, title: str) -> None:
    env, shown = playback.env, ""
    for action, reward in playback.play(seed):
        if action is None:
            continue
        if env.render_mode == "ansi":
            frame: Any = env.render()
            print(frame.removeprefix(shown + "\n"))  # For a board that only grows, print just the new lines.
            shown = frame
        elif not isinstance(env, gym.wrappers.HumanRendering):
            if env.render_mode == "human":  # Older environments draw only when asked.
                env.render()
            print(f"step {playback.steps}: action {action}, reward {reward:g}")
    cut = ", cut short (--eval_max_steps sets that limit)" if playback.cut else ""
    print(f"{title}: {playback.steps} steps, return {format_return(playback.total)}{cut}\n")
