"""Configs, option values and run folders as people write them, and absurd ones."""

import os
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from helpers import lit_rl
from probes import Constant, NormedEncoder

from lit_rl.cli.arguments import Options
from lit_rl.cli.configs import read_config
from lit_rl.cli.experiments.curves import read_curves
from lit_rl.cli.experiments.groups import find_runs
from lit_rl.cli.parser import TrainCLI
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.yaml_text import dump_yaml, load_yaml

MODEL = "model:\n  class_path: DQN\n  init_args:\n    env: CartPole-v1\n"
SEEN = []

# An option's value, and what it means.
SPELLINGS = {
    **dict.fromkeys(["null", "None", "~"]),
    **{"true": True, "False": False, "1e-3": 0.001, "-1e-3": -0.001, "-.5": -0.5, "1e5": 100_000, "2.0": 2.0},
    **{"!!float 1e5": 1e5, "010": 10, "'007'": "007", "'None'": "None", '"null"': "null", "''": ""},
    "[1, None, '2', 1e-3, [x]]": [1, None, "2", 0.001, ["x"]],
    "{'a': None, 3: {items: 'true'}}": {"a": None, 3: {"items": "true"}},
    "{class_path: torch.nn.ReLU}": {"class_path": "torch.nn.ReLU"},
    "!!python/tuple [84, 84]": (84, 84),
    '{"a":1}': {"a": 1},
    "{run}-{step:03}": "{run}-{step:03}",
    **{text: text for text in ["", "#fff", "a #b", "a: b", "*.csv", "-", "=", "a=b", "1:30", "{run}/é.csv", " x "]},
}


class Env(Constant):
    def __init__(self, **kwargs):
        super().__init__()
        SEEN.append(("env", kwargs))


class Wrapper(gym.Wrapper):
    def __init__(self, env, **kwargs):
        super().__init__(env)
        SEEN.append(("wrapper", kwargs))


class Encoder(NormedEncoder):
    def __init__(self, space, **kwargs):
        super().__init__(space)
        SEEN.append(("encoder", kwargs))


def parse(text, options=""):
    Path("mine.yaml").write_text(text)
    return TrainCLI(Options(["--config", "mine.yaml", *shlex.split(options)])).resolved()


def test_values_reach_the_users_code_as_meant_and_again_from_the_saved_run():
    options = "--model DQN --model.total_steps 10 --model.compile false --model.eval_episodes 0 --trainer.logger false"
    args = f"{options} --model.env {__name__}:Env --model.wrappers+ {__name__}.Wrapper".split()
    args += ["--model.encoder", f"{__name__}.Encoder"]
    for setting in ("env_kwargs", "wrappers.init_args", "encoder"):
        args += [word for at, text in enumerate(SPELLINGS) for word in (f"--model.{setting}.v{at}", text)]
        args += [f"--model.{setting}.a.b.c=None", f"--model.{setting}.a.b.d=1", f"--model.{setting}.a.e=x"]
    meant = {f"v{at}": value for at, value in enumerate(SPELLINGS.values())}
    meant["a"] = {"b": {"c": None, "d": 1}, "e": "x"}
    for command in ([*args, "--run_dir", "run"], ["--resume", "run", "--model.total_steps", 20]):
        SEEN.clear()
        assert lit_rl("train", *command) == 0
        assert {(who, repr(got)) for who, got in SEEN} == {(who, repr(meant)) for who in ("env", "wrapper", "encoder")}


def test_evaluation_and_test_settings_work_as_those_of_training(monkeypatch):
    Path("my_sims.py").write_text(f"from {__name__} import Env, Wrapper\n")
    Path("mine.yaml").write_text(
        "model: {init_args: {test_env_kwargs: {split: test, code: '007'}, test_episodes: 2.0}}"
    )
    monkeypatch.setenv("LIT_RL_SPLIT", "validation")
    options = """--model DQN --model.total_steps 10 --model.compile false --model.eval_episodes 1 --trainer.logger false
        --config mine.yaml --model.env probes:Constant --model.eval_env my_sims:Env --model.test_env_kwargs.a.b null
        --model.eval_env_kwargs.split ${LIT_RL_SPLIT} --model.eval_env_kwargs.api_key fakeword1
        --model.eval_env_kwargs.cookie fakeword2 --model.eval_wrappers+ my_sims.Wrapper
        --model.eval_wrappers.size None"""
    meant = [
        ("env", {"split": "validation", "api_key": "fakeword1", "cookie": "fakeword2"}),
        ("wrapper", {"size": None}),
    ]
    for command in ([*options.split(), "--run_dir", "run"], ["--resume", "run", "--model.total_steps", 20]):
        SEEN.clear()
        assert lit_rl("train", *command) == 0
        assert set(map(repr, SEEN)) == set(map(repr, meant))
        monkeypatch.setenv("LIT_RL_EVAL_ENV_KWARGS_API_KEY", "fakeword1")
    saved = read_config(Path("run/config.yaml"))["model"]["init_args"]
    assert (saved["test_env_kwargs"], saved["test_episodes"]) == ({"split": "test", "code": "007", "a": {"b": None}}, 2)
    assert "fakeword1" not in repr(saved)
    assert b"fakeword" not in Path("run/checkpoints/last.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("options", "meant"),
    [("+ a.B", ["gymnasium.Wrapper", "a.B"]), (" []", []), ("+ a.B --model.eval_wrappers ~", None)],
)
def test_evaluations_wrappers_start_from_those_of_training(options, meant, capsys):
    args = f"--model DQN --model.wrappers [gymnasium.Wrapper] --model.eval_wrappers{options} --print_config"
    assert lit_rl("train", *args.split()) == 0
    assert load_yaml(capsys.readouterr().out)["model"]["init_args"]["eval_wrappers"] == meant


def test_a_class_keeps_its_arguments_until_another_replaces_it():
    logger = "trainer: {logger: {init_args: {project: first, group: kept}}}"
    Path("more.yaml").write_text("trainer: {logger: {class_path: WandbLogger, init_args: {project: second}}}")
    arguments = parse(MODEL + logger, "--config more.yaml")["trainer"]["logger"]["init_args"]
    assert (arguments["project"], arguments["group"]) == ("second", "kept")
    config = parse(f"{MODEL}    gamma: 0.5\n    double: false\n{logger}", "--model PPO --trainer.logger CSVLogger")
    assert (config["model"]["class_path"], config["model"]["init_args"]["gamma"]) == ("lit_rl.PPO", 0.5)
    assert config["trainer"]["logger"]["class_path"].endswith(".CSVLogger")


def test_any_text_and_number_survives_being_saved():
    values = ["None", "no", "0o7", "-.5", "1_0", "<<", "2027-01-01", "a\n b", "\x85", "\u2028", "😀", 1e16, 1e-7, 1e5]
    assert repr(load_yaml(dump_yaml(values))) == repr(values)


def test_an_option_overrides_an_argument_that_stands_beside_the_class_path():
    config = parse(
        f"{MODEL}    optimizer: {{class_path: torch.optim.SGD, momentum: 0.5}}", "--model.optimizer.momentum 0"
    )
    assert config["model"]["init_args"]["optimizer"] == {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0}}


@pytest.mark.parametrize("template", ["{epoch}", "{epoch}-{eval/return:.2f}"])
def test_a_file_names_template_stays_text(template):
    config = parse(MODEL, f"--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.filename {template}")
    assert config["trainer"]["callbacks"][0]["init_args"]["filename"] == template


def test_sections_whose_lines_are_commented_out_are_empty():
    empty = "    env_kwargs:\n    wrappers:\n    optimizer:\ntrainer:\n  # max_steps: 5\nseed_everything:\n"
    assert parse(MODEL + empty, "--seed_everything 1") == parse(MODEL, "--seed_everything 1")
    config = parse("seed_everything:\nmodel:\n  class_path: DQN\n  init_args:\n", "--model.env CartPole-v1")
    assert type(config["seed_everything"]) is int
    config = parse(f"{MODEL}trainer:\n  callbacks:\n  - class_path: LearningRateMonitor\n    init_args:\n")
    assert config["trainer"]["callbacks"][0]["class_path"].endswith(".LearningRateMonitor")


def test_yaml_as_other_projects_write_it():
    config = parse(
        """
        base: &base {total_steps: !!float 1e5, gamma: 0.5, hidden_sizes: !!python/tuple [8, 8]}
        tuned: &tuned {<<: *base, gamma: 0.9}
        spare: &spare {gamma: 0.1}
        numbers: {rate: &rate !!float 3e-4}
        model:
          class_path: DQN
          init_args: {<<: *tuned, env: CartPole-v1, learning_rate: *rate, env_kwargs: {sutton_barto_reward: None}}
        trainer: {max_steps: !!float 2e3}
        """
    )
    got = [config["model"]["init_args"][name] for name in ("total_steps", "gamma", "hidden_sizes", "learning_rate")]
    assert repr([*got, config["trainer"]["max_steps"]]) == "[100000, 0.9, [8, 8], 0.0003, 2000]"
    assert config["model"]["init_args"]["env_kwargs"] == {"sutton_barto_reward": None}


def bomb(first, link):
    return ", ".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} " + link % ", ".join([f"*a{n}"] * 9) for n in range(9))]
    )


ABSURD = {
    "alias bomb": (f"{{{bomb('[x]', '[%s]')}}}", "over [\\d,]+ values"),
    "merge bomb": (f"{{{bomb('{x: 1}', '{<<: [%s]}')}}}", "over [\\d,]+ values"),
    "text bomb": (f"[&a {'x' * 64_000}{', *a' * 200}]", "over [\\d,]+ values"),
    "loop": ("[&a [*a]]", "refers to itself"),
    "deep": ("[" * 100 + "]" * 100, "over 32 deep"),
    "code": ("!!python/object/apply:os.mkdir [made]", "tag !!python/object/apply:os.mkdir is not supported"),
    "set": ("!!set {a, b}", "tag !!set is not supported"),
    "wrong tag": ("!!bool perhaps", "cannot be read"),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_absurd_yaml_is_refused_in_files_and_in_options(kind):
    value, message = ABSURD[kind]
    Path("bad.yaml").write_text(f"{MODEL}    env_kwargs:\n      a: {value}")
    options = ("--model.env_kwargs.a", "--model.wrappers", "--model.hidden_sizes", "--trainer.callbacks", "--model")
    for args in [["--config", "bad.yaml"], *([option, value] for option in options)]:
        with pytest.raises(ConfigError, match=message):
            Options(args)
    assert os.listdir() == ["bad.yaml"]


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ("  trainer: {max_steps: 1}", "", "`trainer:` starts at the left margin"),
        ("    trainer: {max_steps: 1}", "", "`trainer:` starts at the left margin"),
        ("  max_steps: 1", "", "Did you mean trainer.max_steps"),
        ("gamma: &gamma 0.5", "", "Did you mean model.gamma"),
        ("    target_network:", "", "target_network must be true or false, but is empty"),
        ("    env_kwargs: {size:3}", "", "put a space after"),
        ("    wrappers: [3]", "", "needs a class_path"),
        ("trainer: fast", "", "trainer must hold settings"),
        pytest.param(f"    hidden_sizes: {[1] * 501}", "", "over 500 values", id="long"),
        pytest.param("#" * 2**22, "", "the limit is 4 MB", id="huge"),
        ("", "--seed 3", "Did you mean --seed_everything"),
        ("", "--model.gamma", "--model.gamma needs a value"),
        ("", "--model.env_kwargs.sizes [1,2", "read as YAML"),
        ("", "--trainer.logger.projct a", "no option trainer.logger.projct"),
        ("", "--trainer.callbacks Timer --trainer.callbacks.verbose 3", "callbacks.verbose must be true or false"),
        ("", "--trainer.callbacks torch.nn.ReLU", "not a subclass of .*Callback"),
        ("", "--trainer.callbacks.every 3", "callbacks needs a class_path"),
        ("", "--model.hidden_sizes [a]", "each a whole number"),
        ("", "--seed_everything abc", "seed_everything must be from 0"),
        ("", "--model.eval_wrappers a.B", "eval_wrappers must be a list"),
        ("", "--model.test_env_kwargs 3", "test_env_kwargs must be a mapping"),
        ("", "--trainer.callbacks Nothing", "no class is called Nothing"),
    ],
)
def test_a_mistake_is_named(more, options, message):
    with pytest.raises(ConfigError, match=message):
        parse(MODEL + more, options)


def test_a_runs_own_config_may_be_larger_than_others():
    Path("config.yaml").write_text(f"model: {'x' * 2**23}")
    Path("checkpoints").mkdir()
    Path("checkpoints/last.ckpt").touch()
    assert len(read_config(Path("config.yaml"))["model"]) == 2**23


def test_a_pipe_is_read_as_a_file_is():
    out, into = os.pipe()
    os.write(into, f"x: &x 0.5\n{MODEL}    gamma: *x\ntrainer:\n".encode())
    os.close(into)
    cli = TrainCLI(Options(["--config", f"/dev/fd/{out}"]))
    os.close(out)
    assert (type(cli.model).__name__, cli.model.gamma) == ("DQN", 0.5)


def test_a_printed_config_with_comments_holds_the_same_settings(capsys):
    for flag in ("--print_config", "--print_config=comments"):
        assert lit_rl("train", "--config", "dqn/atari", flag) == 0
        Path(flag).write_text(text := capsys.readouterr().out)
    assert "    # The discount for each step.\n    gamma:" in text
    assert yaml.safe_load(text) == read_config(Path("--print_config"))
    assert yaml.safe_load(text)["model"]["init_args"]["env_kwargs"]


def test_bad_runs_are_named_and_left_out_of_a_plot(caplog):
    good = {"config.yaml": MODEL.encode(), "metrics.csv": b"env_steps,eval/return\n1,2\n"}
    damage = [("metrics.csv", data) for data in (b"", b"\xff\x00", b"a;b\n1;2\n")]
    damage += [("metrics.csv", b"env_steps,eval/return\n" + row) for row in (b"1,x\n", b"1,nan\n", b"inf,1\n")]
    damage += [("config.yaml", data) for data in (b"", b"[", b"model: {class_path: 3, init_args: {env: a}}")]
    for index, change in enumerate([{}, {}, *(dict([each]) for each in damage)]):
        Path(f"runs/{index}").mkdir(parents=True)
        for name, data in (good | change).items():
            Path(f"runs/{index}", name).write_bytes(data)
    _, (curves,) = read_curves(find_runs([Path("runs")]))
    assert [run.name for run in curves.points] == ["0", "1"]
    assert {line.split()[0] for line in caplog.messages} == {f"runs/{index + 2}" for index in range(len(damage))}
    with pytest.raises(ConfigError, match="must hold numbers"):
        read_curves([Path("runs/5")])
