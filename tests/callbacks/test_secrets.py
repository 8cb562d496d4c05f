"""No secret leaves the private files, and a false alarm costs nothing. Every secret here is invented."""

import json
import shutil
import stat
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import yaml
from helpers import fit, lit_rl, saved, small
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from probes import Constant

from lit_rl import DQN, load_policy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.cli.arguments import Options
from lit_rl.cli.parser import TrainCLI
from lit_rl.deploy.policy import load_module
from lit_rl.utils import errors
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, hide_secrets, reveal, scrub_command

MARK, DIGITS, PIN = "fakeword", 4815162342, 73915286
PHRASE = f"{MARK} one two three four five six seven eight nine ten eleven".split()
SURE = {
    "api_key": MARK,
    "hf_token": MARK,
    "auth": ["me", MARK],
    "server": f"db://me:{MARK}@host.invalid/x",
    "flags": ["--password", MARK],
    "plain": ["password", MARK, "mode", "fast"],
    "pairs": [["Authorization", MARK]],
}
DOUBTFUL = {
    **dict.fromkeys(["openai_key", "db_pass", "key", "jwt", "cookie", "api_key_prod", "clientSecret2", "pw"], MARK),
    "token": DIGITS,
    "card": DIGITS,
    "spaced": f"{DIGITS} 0000 1111",
    "url": f"https://host.invalid/v1?key={MARK}",
    "notify": f"https://hooks.invalid/services/{MARK}",
    "storage": f"AccountName=me;AccountKey={MARK}==",
    "headers": {"X-Custom": MARK},
    "flat": ["Accept", "json", "X-Client-Key", MARK],
    "short": ["-u", "me", "-p", MARK],
    "command": f"connect -u me -p {MARK}",
    "variables": [{"name": "OTHER", "value": MARK}],
    "roles": {f"{MARK}7Qx9Zk2": "admin"},
    "model": f"{MARK}7Qx9Zk2",
    "env": f"{MARK}7Qx9Zk2",
    "a": f"sk-{MARK}",
    "b": f"a1b2/{MARK}7Qx9/Zk2",
    "c": f"{MARK} in four words",
    "d": f"me:{MARK}",
    **dict.fromkeys(["admin_token", "admin_pin", "admin_key", "terminal_key", "import_token", "support_pin"], PIN),
    **dict.fromkeys(["passport", "pin_value", "secret_seed"], PIN),
    **dict.fromkeys(["account_value", "card_limit", "report"], DIGITS),
    "words": " ".join(PHRASE),
    "listed": PHRASE,
    "options": ["token", MARK, "mode", "fast"],
}
HARMLESS = {
    "player_token": "X",
    "pad_token": "<pad>",
    "max_tokens": 4096,
    "seed": 4815162342,
    "render_mode": "rgb_array",
    "map_name": "8x8",
    "desc": ["SFFFFFFFHHFFFFFFFFFG", "#....#  #"],
    "filter_keys": ["image", "direction"],
    "task": "ALE/MontezumaRevenge-v5",
    "level": "BreakoutNoFrameskip-v4",
    "data": ["~/My Data/prices_2024.csv", r"C:\data\train.csv", "answers.txt", "/mnt/sets/20240101"],
    "devices": ["cuda:0", "localhost:8000", "http://127.0.0.1:8000"],
    "classes": ["highway_env.vehicle.behavior.IDMVehicle", "torch.nn.ReLU", "TimeToCollision"],
    "start": ["2024-01-31", "2024-01-31T09:30:00.250+01:00", "2024-01-31 09:30", "run_20240101"],
    "formats": ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d/%m/%Y", "frame_%04d.png", "{run}-{step:03d}"],
    "scenario": "3s5z_vs_3s6z",
    "numbers": {"api_port": 8080, "session_timeout": 3600, "initial_value": 12345, "total_steps": 2**30},
    "scale": "C major",
    "answers": {"words": "token crane slate dance apple"},
    "guesses": ["token", "apple", "crane"],
    "bearer": "Bearer ${LIT_RL_TOKEN}",
    "file": "${LIT_RL_DATA}/train.csv",
}
QUICK = "--model DQN --model.total_steps 20 --model.eval_episodes 1 --model.compile false".split()
QUICK += ["--model.env", f"{__name__}:Takes", "--trainer.logger", "false"]


class Takes(Constant):
    """Notes its arguments."""

    seen = []  # noqa: RUF012

    def __init__(self, **kwargs):
        super().__init__()
        self.seen.append(kwargs)


class Labelled(torch.nn.Flatten):
    def __init__(self, space, label):
        super().__init__()
        self.label = label


class Noted(DQN):
    def __init__(self, env, note=None, **kwargs):
        super().__init__(env, **kwargs)
        self.note = note


@pytest.fixture(autouse=True)
def _nothing_seen():
    yield
    for seen in (Takes.seen, errors.SECRETS_SEEN, errors.DOUBTS_SEEN):
        seen.clear()


def leaks(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    numbers = [path for path in files if path.suffix == ".ckpt" and str(DIGITS) in repr(torch.load(path))]
    texts = [path for path in files if any(word.encode() in path.read_bytes() for word in (MARK, str(DIGITS)))]
    return sorted({path.name for path in numbers + texts})


def private_file(folder="."):
    (file,) = Path(folder).rglob("private-*.yaml")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    return file


def train(env_kwargs, *options, **settings):
    Path("mine.yaml").write_text(json.dumps({"model": {"init_args": {"env_kwargs": env_kwargs, **settings}}}))
    return lit_rl("train", *QUICK, "--config", "mine.yaml", "--run_dir", "run", *options)


@pytest.mark.parametrize("name", SURE | DOUBTFUL)
def test_what_is_withheld_from_where(name):
    settings = {"env_kwargs": {name: (SURE | DOUBTFUL)[name]}}
    public = hide(settings)
    assert MARK not in repr(public)
    assert str(DIGITS) not in repr(public)
    assert str(PIN) not in repr(public)
    assert hide(public) == public
    assert hide_secrets(settings) == settings if name in DOUBTFUL else MARK not in repr(hide_secrets(settings))


def test_what_is_plainly_harmless_is_kept():
    Path("tmp7qx9zk2").mkdir()
    own = {"env": "my_sims.v2x9:Secret-v0", "wrappers": ["a.b.c.d.TokenWrapper", {"class_path": "a.b.c.d.Keys"}]}
    settings = own | {"env_kwargs": HARMLESS | {"folder": "tmp7qx9zk2/out.csv"}}
    assert hide(settings) == settings


def test_the_command_line_keeps_only_what_is_harmless():
    kept = ["train", "--config", "dqn/cartpole", "--model.learning_rate=3e-4", "--model.hidden_sizes", "[64,64]"]
    kept += [
        "--model.env",
        "sims:Corridor-v0",
        "--trainer.callbacks+=EvaluationVideos",
        "--model.total_steps",
        "200000",
    ]
    assert scrub_command(kept) == kept
    for name, value in (SURE | DOUBTFUL).items():
        option, text = f"--model.env_kwargs.{name}", value if isinstance(value, str) else json.dumps(value)
        assert scrub_command([option, text, f"{option}={text}"]) == [option, "***", f"{option}=***"]
    assert MARK not in repr(scrub_command([f"-p{MARK}", f"db.pass={MARK}", f"{MARK}7Qx9Zk2==", "-k", MARK]))


def test_doubtful_settings_stay_in_the_private_config_and_cost_nothing():
    given = DOUBTFUL | {"enemy_token": "circle"}
    encoder = {"class_path": f"{__name__}.Labelled", "init_args": {"label": f"{MARK}7Qx9Zk2"}}
    assert train(given, "--trainer.logger", "CSVLogger", encoder=encoder) == 0
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 30) == 0
    Path("run").rename("moved")
    for target in ("moved", "moved/checkpoints/last.ckpt"):
        assert lit_rl("evaluate", target, "--episodes", 1) == lit_rl("play", target, "--text") == 0
        labels = {each.label for each in load_policy(target).module.modules() if isinstance(each, Labelled)}
        assert labels == {f"{MARK}7Qx9Zk2"}
    assert all(kwargs == given for kwargs in Takes.seen)
    assert leaks("moved") == ["config.yaml"]
    assert {stat.S_IMODE(Path("moved", name).stat().st_mode) for name in ("config.yaml", "changes.yaml")} == {0o600}


def test_a_checkpoint_without_its_private_file_takes_them_from_variables(monkeypatch):
    path = Path(saved(fit(small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs={"token": DIGITS}))))
    private_file().unlink()
    with pytest.raises(ConfigError, match="variable LIT_RL_TOKEN"):
        load_module(path)
    monkeypatch.setenv("LIT_RL_TOKEN", str(DIGITS))
    load_module(path)
    assert Takes.seen[-1] == {"token": DIGITS}


def test_a_subclass_never_gets_a_placeholder(monkeypatch):
    path = saved(fit(small(Noted, note=(note := f"{MARK}7Qx9Zk2"), total_steps=10)))
    assert Noted.load_from_checkpoint(path).note == load_policy(path).module.note == note
    with Path(path).open("rb") as stream, pytest.raises(ConfigError, match="Pass note"):
        Noted.load_from_checkpoint(stream)
    private_file().unlink()
    assert leaks(".") == []
    for load in (Noted.load_from_checkpoint, lambda path, **given: load_policy(path, **given).module):
        with pytest.raises(ConfigError, match="variable LIT_RL_NOTE"):
            load(path)
        assert load(path, note="other").note == "other"
    monkeypatch.setenv("LIT_RL_NOTE", note)
    assert Noted.load_from_checkpoint(path).note == note


def test_the_command_expands_the_own_setting_of_a_subclass(monkeypatch):
    monkeypatch.setenv("LIT_RL_MINE", MARK)
    options = Options([*QUICK, "--model", f"{__name__}.Noted", "--model.note", "${LIT_RL_MINE}"])
    assert TrainCLI(options).model.note == MARK
    with pytest.raises(ConfigError, match="Did you mean note"):
        TrainCLI(Options(["--model", f"{__name__}.Noted", "--model.nope", "x"]))


def test_a_doubtful_setting_that_a_callback_changed_comes_back_on_resume():
    first, second, third = (f"{MARK}7Qx9Zk{number}" for number in range(3))
    change = LambdaCallback(on_train_start=lambda _, module: setattr(module, "note", second))
    path = saved(fit(small(Noted, note=first, total_steps=10), callbacks=[change]))
    assert fit(small(Noted, note=first, total_steps=20), path).note == second
    assert fit(small(Noted, note=third, total_steps=20), path).note == third
    private_file().unlink()
    with pytest.raises(ConfigError, match="variable LIT_RL_NOTE"):
        fit(small(Noted, note=first, total_steps=20), path)


def test_a_false_alarm_costs_nothing_under_a_stock_trainer():
    given = {"door_key": "yellow", "level": "very_hard_with_more_walls", "cookie": MARK, "token": DIGITS}
    model = small(DQN, f"{__name__}:Takes", total_steps=20, eval_episodes=1, env_kwargs=given)
    fit(model, enable_checkpointing=True)  # which saves and deletes checkpoints as it goes
    assert leaks(".") == [private_file("checkpoints").name]
    Path("elsewhere").mkdir()
    DQN.load_from_checkpoint(shutil.copy(model.trainer.checkpoint_callback.best_model_path, "elsewhere"))
    Path("checkpoints").rename("moved")
    DQN.load_from_checkpoint(Path("moved/last.ckpt").rename("moved/renamed.ckpt"))
    assert lit_rl("evaluate", "moved/renamed.ckpt", "--episodes", 1) == 0
    assert all(kwargs == given for kwargs in Takes.seen)


def test_a_checkpoint_does_not_depend_on_a_config_that_a_person_keeps():
    (mine := Path("config.yaml")).write_text("model: {init_args: {env_kwargs: {door_key: yellow}}}")
    fit(small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs={"door_key": "yellow"}), enable_checkpointing=True)
    mine.write_text(mine.read_text().replace("yellow", "green"))
    DQN.load_from_checkpoint("checkpoints/last.ckpt")
    assert Takes.seen[-1] == {"door_key": "yellow"}


def test_the_private_file_stays_out_of_the_folder_that_wandb_uploads():
    files = Path("wandb/run-20240101_120000-abc/files")
    model = small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs={"cookie": MARK})
    fit(model, callbacks=[ModelCheckpoint(files / "checkpoints", "one")], enable_checkpointing=True)
    assert leaks(files) == []
    assert DQN.load_from_checkpoint(files / "checkpoints/one.ckpt").private_settings["env_kwargs"] == {"cookie": MARK}


def test_another_checkpoint_plugin_gets_no_doubtful_value():
    model = small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs={"cookie": MARK})
    path = saved(fit(model, plugins=[type("Plugin", (TorchCheckpointIO,), {})()]))
    assert leaks(".") == []
    with pytest.raises(ConfigError, match="variable LIT_RL_COOKIE"):
        DQN.load_from_checkpoint(path)


@pytest.mark.parametrize("in_run_folder", [False, True])
def test_a_changed_doubtful_argument_of_the_encoder_is_refused(in_run_folder):
    def encoder(key):
        return {"class_path": f"{__name__}.Labelled", "init_args": {"label": {"key": key}}}

    def build(key, steps):
        return small(DQN, total_steps=steps, encoder=encoder(key))

    first = fit(build("position", 10), callbacks=[RunCheckpoints("run")] * in_run_folder, enable_checkpointing=True)
    path = first.trainer.checkpoint_callback.last_model_path
    with pytest.raises(ConfigError, match="another encoder"):
        fit(build("velocity", 20), path, enable_checkpointing=True)
    assert fit(build("position", 20), path, enable_checkpointing=True).env_steps == 20
    for load in (DQN.load_from_checkpoint, load_policy):
        with pytest.raises(ConfigError, match="another encoder"):
            load(path, encoder=encoder("velocity"))


def test_two_values_never_share_a_placeholder():
    settings = {"key": "first", "env_kwargs": {"key": "second", "a": {"key": "third"}, "a_key": "fourth"}}
    names = {"a": {"key": "${LIT_RL_A_KEY}"}, "a_key": "${LIT_RL_A_KEY_}", "key": "${LIT_RL_KEY}"}
    assert hide(settings) == hide(dict(reversed(settings.items()))) == {"key": "${LIT_RL_KEY_}", "env_kwargs": names}
    assert hide({"pw": "first", "other": "${LIT_RL_PW}"})["pw"] == "${LIT_RL_PW_}"


def test_from_python_no_logger_or_checkpoint_gets_them():
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    named = {"db": namedtuple("Login", "user password")("me", MARK), "shape": namedtuple("Shape", "x y")(3, 4)}
    model = small(DQN, Takes, total_steps=10, env_kwargs=SURE | DOUBTFUL | named)
    saved(fit(model, logger=loggers))
    assert len(list(Path().rglob("hparams.yaml"))) == 2
    assert leaks(".") == [private_file().name]
    assert model.hparams["env_kwargs"]["shape"] == (3, 4)
    assert MARK not in repr([model.private_settings["env_kwargs"][name] for name in (*SURE, "db")])


def test_a_replaced_secret_stays_off_the_record():
    assert train({"api_key": MARK, "cookie": "first one"}) == 0
    more = ["--model.env_kwargs.api_key", MARK * 2, "--model.env_kwargs.cookie", "second one"]
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 30, *more, "--model.env_kwargs.secret", MARK) == 0
    (entry,) = yaml.safe_load(Path("run/changes.yaml").read_text())
    assert entry["settings"]["model.env_kwargs.cookie"] == {"from": "first one", "to": "second one"}
    assert leaks("run") == []


@pytest.mark.parametrize("value", [MARK, "fake7", 7391])
def test_messages_quote_no_doubtful_value(value):
    with pytest.raises(ConfigError, match="unexpected keyword") as refusal:
        DQN("CartPole-v1", env_kwargs={"openai_key": value})
    assert str(value) not in str(refusal.value) + str(refusal.value.__cause__)
    assert errors.scrub(f"Denied: {value}, 173910") == "Denied: ***, 173910"


def test_variables_are_expanded_inside_text(monkeypatch):
    monkeypatch.setenv("LIT_RL_DATA", str(Path.cwd()))
    monkeypatch.setenv("LIT_RL_TOKEN", MARK)
    given = {
        "file": "${LIT_RL_DATA}/train.csv",
        "headers": {"Authorization": "Bearer ${LIT_RL_TOKEN}"},
        "server": "db://me:${LIT_RL_TOKEN}@host.invalid",
        "other": "${HOME}",
    }
    assert train(given) == lit_rl("evaluate", "run", "--episodes", 1) == 0
    expanded = {
        "file": f"{Path.cwd()}/train.csv",
        "headers": {"Authorization": f"Bearer {MARK}"},
        "server": f"db://me:{MARK}@host.invalid",
        "other": "${HOME}",
    }
    assert all(kwargs == expanded for kwargs in Takes.seen)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]["env_kwargs"] == given
    assert leaks("run") == []
    with pytest.raises(ConfigError, match="variable LIT_RL_UNSET"):
        reveal({"file": "${LIT_RL_UNSET}/train.csv"})


def test_a_run_folder_from_python_keeps_doubtful_settings_too():
    model = small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs=DOUBTFUL)
    fit(model, callbacks=[RunCheckpoints("run")], enable_checkpointing=True)
    assert lit_rl("evaluate", "run", "--episodes", 1) == 0
    DQN.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert all(kwargs == DOUBTFUL for kwargs in Takes.seen)
    assert leaks("run") == ["config.yaml"]
    assert stat.S_IMODE(Path("run/config.yaml").stat().st_mode) == 0o600


def test_variables_name_the_environment_and_the_first_weights(monkeypatch):
    monkeypatch.setenv("LIT_RL_ID", "Takes")
    monkeypatch.setenv("LIT_RL_RUNS", str(Path.cwd()))
    assert train({}) == 0
    options = ["--model.env", __name__ + ":${LIT_RL_ID}", "--model.init_from", "${LIT_RL_RUNS}/run"]
    assert train({}, *options, "--run_dir", "second") == lit_rl("evaluate", "second", "--episodes", 1) == 0
