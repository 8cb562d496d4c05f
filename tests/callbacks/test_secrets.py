"""No secret leaves the run folder's private config, and a false alarm costs nothing. Every secret here is invented."""

import json
import stat
from pathlib import Path

import pytest
import torch
import yaml
from helpers import fit, lit_rl, saved, small
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from probes import Constant

from lit_rl import DQN, load_policy
from lit_rl.callbacks import RunCheckpoints
from lit_rl.deploy.policy import load_module
from lit_rl.utils import errors
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide, hide_secrets, reveal, scrub_command

MARK, DIGITS = "fakeword", 4815162342
SURE = {
    "api_key": MARK,
    "hf_token": MARK,
    "auth": ["me", MARK],
    "server": f"db://me:{MARK}@host.invalid/x",
    "flags": ["--password", MARK],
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
    "start": "2024-01-31",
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


def train(env_kwargs, *options, **settings):
    Path("mine.yaml").write_text(json.dumps({"model": {"init_args": {"env_kwargs": env_kwargs, **settings}}}))
    return lit_rl("train", *QUICK, "--config", "mine.yaml", "--run_dir", "run", *options)


@pytest.mark.parametrize("name", SURE | DOUBTFUL)
def test_what_is_withheld_from_where(name):
    settings = {"env_kwargs": {name: (SURE | DOUBTFUL)[name]}}
    public = hide(settings)
    assert MARK not in repr(public)
    assert str(DIGITS) not in repr(public)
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


def test_a_checkpoint_away_from_its_folder_takes_them_from_variables(monkeypatch):
    path = Path(saved(fit(small(DQN, f"{__name__}:Takes", total_steps=10, env_kwargs={"token": DIGITS}))))
    with pytest.raises(ConfigError, match="variable LIT_RL_TOKEN"):
        load_module(path)
    monkeypatch.setenv("LIT_RL_TOKEN", str(DIGITS))
    load_module(path)
    assert Takes.seen[-1] == {"token": DIGITS}


def test_a_subclass_never_gets_a_placeholder():
    path = saved(fit(Noted("CartPole-v1", note=f"{MARK}7Qx9Zk2", total_steps=10, eval_episodes=0, compile=False)))
    assert leaks(".") == []
    with pytest.raises(ConfigError, match="variable LIT_RL_NOTE"):
        load_policy(path)
    assert load_policy(path, note="other").module.note == "other"


def test_from_python_no_logger_or_checkpoint_gets_them():
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    saved(fit(small(DQN, Takes, total_steps=10, env_kwargs=SURE | DOUBTFUL), logger=loggers))
    assert len(list(Path().rglob("hparams.yaml"))) == 2
    assert leaks(".") == []


def test_a_replaced_secret_stays_off_the_record():
    assert train({"api_key": MARK, "cookie": "first one"}) == 0
    more = ["--model.env_kwargs.api_key", MARK * 2, "--model.env_kwargs.cookie", "second one"]
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 30, *more, "--model.env_kwargs.secret", MARK) == 0
    (entry,) = yaml.safe_load(Path("run/changes.yaml").read_text())
    assert entry["settings"]["model.env_kwargs.cookie"] == {"from": "first one", "to": "second one"}
    assert leaks("run") == []


def test_messages_quote_no_doubtful_text():
    with pytest.raises(ConfigError, match="unexpected keyword") as refusal:
        DQN("CartPole-v1", env_kwargs={"openai_key": MARK})
    assert MARK not in str(refusal.value) + str(refusal.value.__cause__)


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
