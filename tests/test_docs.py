"""The examples in the docs run, and their links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import ROOT, lit_rl

from lit_rl import BC, load_policy

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readme_example():
    names = {}
    exec(examples("README.md", "python")[0].replace("20_000", "200"), names)
    assert names["action"] in (0, 1)


def test_the_python_page():
    names, after = {"__name__": "page"}, []
    for example in examples("docs/python.md", "python"):
        exec(example, names)
        after.append(SimpleNamespace(**names))
    basics, used, curriculum, custom, frozen, q, compared = after
    assert basics.validated[0]["eval/return"] == basics.model.reporter.latest["eval/return"]
    assert torch.cat(basics.batches).tolist() == basics.actions.tolist() == [used.action] * 6
    assert (used.probabilities.argmax(), used.probabilities.sum()) == (used.action, pytest.approx(1))
    assert curriculum.trainer.callback_metrics["curriculum/length"] == pytest.approx(0.25)
    logged = custom.trainer.callback_metrics
    assert 0 <= logged["episode/survived"] <= 1 < logged["eval/worst"] < logged["eval/return"]
    torch.testing.assert_close(frozen.model.q.network.trunk.encoder.module.state_dict(), frozen.pretrained.state_dict())
    assert (q.left, q.right) == pytest.approx((2, 2), abs=0.2)
    assert compared.rule["return_mean"] > 450 > compared.learned["return_mean"] == basics.tested[0]["test/return"]


def test_the_example_config(capsys):
    Path("example.yaml").write_text(examples("docs/configuration.md", "yaml")[0])
    assert lit_rl("train", "--config", "example.yaml", "--print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["init_args"]["total_steps"], config["trainer"]["max_time"]) == (100_000, "00:01:00:00")


@pytest.mark.parametrize("guide", range(4), ids=["environment", "network", "algorithm", "stable_baselines3"])
def test_a_guide(guide, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for text in examples("docs/guides.md", "(?:python|yaml)"):
        Path(text.split()[1]).write_text(text)
    for command, *words in map(shlex.split, examples("docs/guides.md", "bash")[guide].splitlines()):
        if command == "python":
            assert runpy.run_path(words[0])["steps"] > 50
            return
        assert lit_rl(*words, *["--seed_everything", 0] * ("--run_dir" in words)) == 0
    assert "return 1.00 ± 0.00" in capsys.readouterr().out
    if guide == 2:  # A user's algorithm gets batches, and draws from its `sample`.
        assert set(load_policy("runs/soft").batch([0] * 9, deterministic=False)) <= {0, 1}


def test_the_simulators_page(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("points.py").write_text(examples("docs/simulators.md", "python")[0])
    for _, *words in map(shlex.split, "".join(examples("docs/simulators.md", "bash")[:2]).splitlines()):
        assert (
            lit_rl(*[word.replace("6000", "240") for word in words], *["--seed_everything", 0] * ("train" in words))
            == 0
        )
    assert float(re.search(r"success_rate (\S+)", capsys.readouterr().out)[1]) > 0.9


def test_the_experiments_page(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("tank.py").write_text(examples("docs/experiments.md", "python")[0])
    commands = examples("docs/experiments.md", "bash")[0]
    shorter = {
        "4000": "8 --model.compile false --model.eval_max_steps 2",
        " 3 4 5": "",
        "30": "2",
        "seeds 3": "seeds 1",
    }
    for long, short in shorter.items():
        commands = commands.replace(long, short)
    for _, *words in map(shlex.split, commands.splitlines()):
        assert lit_rl(*words) == 0
    assert re.search(r"\| tuned \|.*\| tank:Tank \| 2 \| -\d", capsys.readouterr().out)
    assert Path("tank.png").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_log_becomes_a_dataset(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rows = [
        "episode,level,inflow,valve,reward,failed",
        "a,50,1,0.25,2,",
        "a,60,1,1,3,",
        "a,99,1,,,1",
        "b,5,2,0,1,",
        "b,6,2,,,0",
    ]
    Path("log.csv").write_text("\r\n".join(rows), "utf-8-sig")
    exec(examples("docs/demonstrations.md", "python")[0], {})
    first, second = BC(demonstrations="plant/log-v0").demonstrations.read()
    assert (first.action.tolist(), first.reward.tolist()) == ([[-0.5], [1]], [2, 3])
    assert (first.frames[0][:, 0].tolist(), first.terminated, second.terminated) == ([50, 60, 99], True, False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
