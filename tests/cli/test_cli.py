import json
import shlex
import signal
import time
from pathlib import Path

import probes
import pytest
import torch
import yaml
from helpers import ROOT, lit_rl, metrics, script, summary, weights

from lit_rl.cli.configs import bundled_names
from lit_rl.utils.yaml_text import load_yaml

ORDINARY = "--model DQN --model.env CartPole-v1 --model.total_steps 3e2 --model.eval_episodes 1"
ORDINARY += " --model.train_freq 1"
DQN = f"{ORDINARY} --model.compile false --model.batch_size 64 --model.learning_rate 1e-3 --model.lr_schedule constant"
QUICK = f"{DQN} --trainer.logger false"


def train(options, *more):
    return lit_rl("train", *shlex.split(options), *more)


def printed_config(capsys, options):
    assert train(f"{options} --print_config") == 0
    return yaml.safe_load(capsys.readouterr().out)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_ordinary_run_fills_its_folder_and_prints_no_warnings():
    process = script("train.py", *shlex.split(ORDINARY))
    output, errors = process.communicate()
    assert (process.returncode, output) == (0, "")
    (run,) = Path("runs").iterdir()
    said = [line for line in errors.splitlines() if line and not line.startswith("DQN ")]
    starts = ["Run folder", "W&B is offline. To upload", "Trained for 300 steps. Best evaluation", "Checkpoint"]
    assert [line.split(":")[0] for line in said[:-1]] == starts
    assert said[-1] == f"To evaluate it: lit-rl evaluate {run}"
    assert "300/300" in errors
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert {path.name for path in run.iterdir()} == {
        ".lock",
        "config.yaml",
        "checkpoints",
        "metrics.csv",
        "summary.json",
        "wandb",
    }
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    assert summary(run).keys() == {
        "env_steps",
        "episodes",
        "updates",
        "seconds",
        "return_mean",
        "best_eval_return",
        "last_eval_return",
    }
    assert (summary(run)["env_steps"], summary(run)["updates"]) == (300, 270)
    names = {
        "env_steps",
        "episode/return",
        "episode/length",
        "eval/return",
        "train/q_loss",
        "time/env_steps_per_second",
    }
    assert names <= metrics(run)[0].keys()


def test_the_saved_config_repeats_the_run_and_other_runs_get_other_seeds():
    assert train(QUICK, "--run_dir", "a") == train("--config a/config.yaml --run_dir b") == 0
    assert train(QUICK, "--run_dir", "c") == 0
    first, again, other = (weights(f"{run}/checkpoints/last.ckpt")["q.network.output.weight"] for run in "abc")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_configs_stack_and_options_override(capsys):
    Path("more.yaml").write_text(
        "model:\n  init_args: {gamma: 0.5, batch_size: 1e3, buffer_size: 02000, learning_rate: 3e-4}\n"
    )
    options = "--config dqn/cartpole --config more.yaml --model.gamma=0.25 --trainer.max_steps 2.5e3"
    config = printed_config(capsys, f"{options} --model.stop_at_return -1e-1 --model.env_kwargs.g 9.8")
    model = config["model"]["init_args"]
    assert (model["env"], model["gamma"], model["batch_size"]) == ("CartPole-v1", 0.25, 1_000)
    assert (model["learning_rate"], model["stop_at_return"], model["env_kwargs"]) == (3e-4, -0.1, {"g": 9.8})
    assert (config["trainer"]["max_steps"], model["buffer_size"]) == (2_500, 2_000)
    assert not Path("runs").exists()


def test_text_that_looks_like_a_number_is_saved_as_text(capsys):
    names = {"name": "1e5", "id": "12e34567", "group": "0189"}
    assert train(DQN, *(f"--trainer.logger.{key}={text}" for key, text in names.items()), "--print_config") == 0
    assert names.items() <= load_yaml(capsys.readouterr().out)["trainer"]["logger"]["init_args"].items()


def test_quoted_text_reaches_the_environment_and_the_saved_run_as_text(monkeypatch):
    given = {"code": "0189", "size": "1e5", "on": "true", "note": "a: b", "blank": "", "ids": ["12", "null", 12]}
    seen, init = [], probes.Constant.__init__
    monkeypatch.setattr(probes.Constant, "__init__", lambda env, **kwargs: seen.append(kwargs) or init(env))
    Path("mine.yaml").write_text(json.dumps({"model": {"init_args": {"env": "probes:Constant", "env_kwargs": given}}}))
    assert train(f"{DQN} --config mine.yaml --run_dir run --model.env_kwargs.n 5", "--model.env_kwargs.pin='007'") == 0
    assert train("--resume run --model.total_steps 400") == 0
    given |= {"n": 5, "pin": "007"}
    assert {repr(kwargs) for kwargs in seen} == {repr(given)}
    assert load_yaml(Path("run/config.yaml").read_text())["model"]["init_args"]["env_kwargs"] == given
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["hyper_parameters"]["env_kwargs"] == given


def test_a_quoted_list_is_refused_with_the_cause(capsys):
    Path("mine.yaml").write_text("model: {init_args: {hidden_sizes: '[8, 8]'}}")
    assert train(f"{QUICK} --config mine.yaml") == 2
    assert "quotes make [8, 8] text" in capsys.readouterr().err


def test_a_config_reads_the_same_as_windows_saves_it(capsys):
    text = (ROOT / "configs/dqn/cartpole.yaml").read_text()
    Path("mi configuración.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert printed_config(capsys, "--config 'mi configuración.yaml'") == printed_config(capsys, "--config dqn/cartpole")


def test_a_users_own_environment_encoder_optimizer_and_wrapper_come_from_the_working_folder(capsys):
    Path("my_things.py").write_text("from probes import Constant, NormedEncoder\n")
    Path("mine.yaml").write_text(
        """
        model:
          class_path: DQN
          init_args:
            env: my_things:Constant-v0
            env_kwargs: {length: 10}
            wrappers: [{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 4}}]
            encoder: {class_path: my_things.NormedEncoder, init_args: {width: 3}}
            optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.5}}
            total_steps: 100
            compile: false
        trainer: {logger: false}
        """
    )
    assert train("--config mine.yaml --run_dir run --model.optimizer.init_args.momentum 0.75") == 0
    last = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert last["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.75
    assert last["state_dict"]["q.network.trunk.encoder.module.0.weight"].shape == (3, 1)
    assert lit_rl("evaluate", "run", "--json", "--episodes", "1e1", "--env", "my_things:Constant") == 0
    result = json.loads(capsys.readouterr().out)
    assert result == {"episodes": 10, "episodes_cut": 0, "return_mean": 4, "return_std": 0, "length_mean": 4}


def test_evaluation_depends_on_its_seed_alone(capsys):
    train(QUICK, "--run_dir", "run", "--seed_everything", 0)
    process = script("evaluate.py", "run", "--json", "--seed", 1)
    first = json.loads(process.communicate()[0])
    results = [lit_rl("evaluate", "run", "--json", "--seed", seed) or capsys.readouterr().out for seed in (1, 2)]
    assert first["episodes"] == 100
    assert json.loads(results[0]) == first != json.loads(results[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "No algorithm was chosen"),
        ("--model DQM", "Did you mean DQN?"),
        ("--model DQN", "model.env must be set"),
        ("--config dqn/cartpol", "Did you mean dqn/cartpole?"),
        (f"{DQN} --model.env CartPol-v1", "Did you mean: `CartPole`?"),
        (f"{DQN} --model.env nowhere:Env-v0", "No module named 'nowhere'"),
        (f"{DQN} --model.env Pendulum-v1", "DQN needs Discrete actions"),
        (f"{DQN} --model.env_kwargs.colour red", "unexpected keyword argument 'colour'"),
        (f"{DQN} --model.env FrozenLake-v1 --model.env_kwargs.map_name 5x5", "KeyError: '5x5'"),
        (f"{DQN} --model.wrappers [gymnasium.wrappers.ClipAction]", "requires a Box action space"),
        (f"{DQN} --model.encoder probes.NormedEncoder --model.encoder.width wide", "encoder does not work"),
        (f"{DQN} --model.wrappers [gymnasium.wrappers.NormalizeObservation]", "Use normalize_observations"),
        (f"{DQN} --model.encoder conv", "needs observations that are images"),
        (f"{DQN} --model.gama 0.9", "no option model.gama for DQN. Did you mean gamma?"),
        (f"{DQN} --gamma 0.9", "Did you mean model.gamma?"),
        (f"{DQN} --trainer.max_step 5", "Did you mean max_steps?"),
        (f"{DQN} --model.gamma high", "model.gamma must be a number, but is high"),
        (f"{DQN} --model.gamma 1.5", "gamma must be between 0 and 1, but is 1.5"),
        (f"{DQN} --model.learning_rate .nan", "learning_rate must be a number above 0"),
        (f"{DQN} --model.total_steps 2.5", "model.total_steps must be a whole number"),
        (f"{DQN} --model.num_envs 0", "num_envs must be a whole number of at least 1"),
        (f"{DQN} --model.compile maybe", "model.compile must be auto or true or false"),
        (f"{DQN} --model.buffer_size 10", "batch_size (64) must not exceed buffer_size (10)"),
        (f"{DQN} --model.learning_starts 300", "Nothing would be learned"),
        (f"{DQN} --model.encoder no.Such", "cannot import no.Such"),
        (f"{DQN} --model.optimizer '{{class_path: torch.optim.SGD, lr: 1}}'", "through learning_rate"),
        (f"{DQN} --model.optimizer '{{class_path: torch.optim.SGD, momentum: -1}}'", "Invalid momentum"),
        (f"{DQN} --trainer.precision 12", "trainer.precision must be"),
        (f"{DQN} --trainer.accelerator abacus", "abacus"),
        (f"{DQN} --trainer.devices 2 --trainer.strategy ddp_spawn", "use --trainer.strategy ddp,"),
        (f"{DQN} --trainer.max_time soon", "DD:HH:MM:SS"),
        (f"{DQN} --trainer.gradient_clip_val 1", "max_grad_norm"),
        (f"{DQN} --trainer.callbacks EarlyStopping", "trainer.callbacks.monitor must be set"),
        (f"{DQN} --seed_everything -1", "seed_everything must be from 0"),
        (f"{DQN} --run_dir", "expected one argument"),
        (
            f"{DQN} --model.total_steps 1e13 --model.buffer_size 1e13",
            "10,000,000,000,000 transitions of 45 bytes needs",
        ),
        (f"{DQN} --model.priority_alpha 2", "priority_alpha must be between 0 and 1"),
        ("--config pdqn/moving --model.option_parameters [[0],[2],[]]", "of indices below 2"),
        (f"{DQN} --model.env_kwargs.api_key ${{LIT_RL_KEY}}", "Put it in the variable LIT_RL_KEY"),
        ("--resume nowhere", "nothing to resume"),
    ],
)
def test_bad_input_ends_before_training_with_one_line(options, message, capsys):
    assert train(options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("model: {class_path: DQN, env: CartPole-v1}", "belongs under model.init_args"),
        ("run_dir: here", "on the command line"),
        ("model:\n\tclass_path: DQN\n", "line 2"),
        ("model: {class_path: DQN, init_args: {env: CartPole-v1, env: Acrobot-v1}}", "env is set twice"),
        ("model: {class_path: DQN, init_args: {env: CartPole-v1, gama: 0.9}}", "Did you mean gamma?"),
        ("model: {class_path: DQN, init_args: {env: CartPole-v1, gamma: high}}", "model.gamma must be a number"),
        ("model: {class_path: DQN, init_args: {env: CartPole-v1}}\ntrainer: {max_step: 1}", "Did you mean max_steps?"),
        ("model: {class_path: DQN, init_args: {env: CartPole-v1}}\ntraner: {max_steps: 1}", "no option traner"),
    ],
)
def test_a_bad_config_file_ends_with_one_line(text, message, capsys):
    Path("bad.yaml").write_text(text)
    assert train("--config bad.yaml") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_lists_options_algorithms_and_configs(capsys):
    assert train("--help") == 0
    general = capsys.readouterr().out
    assert all(word in general for word in ["--resume", "--model.total_steps", "REINFORCE", *bundled_names()])
    assert train("--config ddpg/pendulum --help") == 0
    assert "--model.noise gaussian" in capsys.readouterr().out


def test_a_run_folder_is_never_overwritten(capsys):
    train(QUICK, "--run_dir", "run")
    before = files_in("run")
    assert train(QUICK, "--run_dir", "run") == 2
    assert "--resume run" in capsys.readouterr().err
    for change in ("--model.hidden_sizes [3]", "--model.total_steps 100", "--seed_everything 1"):
        assert train(f"--resume run {change}") == 2
    assert files_in("run") == before


def test_fast_dev_run_leaves_nothing_behind():
    assert train(DQN, "--trainer.fast_dev_run", "true") == 0
    assert not list(Path().iterdir())


def test_resuming_leaves_one_row_for_each_step(capsys):
    keep = "--trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath run/kept --trainer.callbacks.save_top_k -1"
    train(f"{QUICK} {keep} --model.log_interval 10 --run_dir run --trainer.max_epochs 5")
    assert train("--resume run") == 2
    assert "--trainer.max_epochs -1" in capsys.readouterr().err
    (early,) = Path("run/kept").glob("epoch=1-*")
    assert train(f"--resume {early}") == 2
    assert "would erase the run up to step 150" in capsys.readouterr().err
    Path("run/checkpoints/last.ckpt").unlink()
    assert train(f"--resume {early} --trainer.max_epochs -1 --trainer.callbacks null") == 0
    Path("run").rename("moved")
    assert train("--resume moved --model.total_steps 4e2") == 0
    assert [int(row["env_steps"]) for row in metrics("moved")] == list(range(10, 401, 10))
    assert (summary("moved")["env_steps"], summary("moved")["updates"]) == (400, 370)
    assert "total_steps: 400" in Path("moved/config.yaml").read_text()


def test_learning_rates_reach_the_metrics_file():
    train(f"{QUICK} --run_dir run --trainer.callbacks LearningRateMonitor")
    assert {row["lr-Adam"] for row in metrics("run")} == {"", "0.001"}


def test_a_failing_environment_loses_nothing():
    with pytest.raises(RuntimeError, match="simulator crashed"):
        train(f"{QUICK} --run_dir run --model.env probes:Breaks --model.env_kwargs.how raise --model.eval_episodes 0")
    assert summary("run")["env_steps"] == 49
    assert train("--resume run --model.total_steps 80") == 0
    assert summary("run")["updates"] == 50


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_saves_the_run_and_exits_with_an_error(stop, code):
    options = f"{DQN} --run_dir run --model.total_steps 1e6 --model.log_interval 10"
    process = script("train.py", *shlex.split(options), "--model.subprocesses", "true")
    while not Path("run/metrics.csv").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(stop)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == code
    assert "--resume run" in errors
    assert "Traceback" not in errors
    last = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert last["lit_rl"]["env_steps"] == summary("run")["env_steps"] > 0


def test_play_prints_the_steps_of_an_environment_with_no_text_picture(capsys):
    train(QUICK, "--run_dir", "run")
    assert lit_rl("play", "run", "--text", "--episodes", 1, "--seed", 0) == 0
    *steps, end, _ = capsys.readouterr().out.splitlines()
    assert end == f"Episode 1: {len(steps)} steps, return {len(steps)}"
    assert lit_rl("play", "run", "--suggest") == 2
