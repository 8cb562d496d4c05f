"""The examples in the docs run."""

import re
from pathlib import Path

import yaml
from helpers import ROOT, lit_rl, summary

from lit_rl import load_policy


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readme_example():
    names = {}
    exec(examples("README.md", "python")[0].replace("20_000", "200"), names)
    assert names["action"] in (0, 1)


def test_the_example_config(capsys):
    Path("example.yaml").write_text(examples("docs/configuration.md", "yaml")[0])
    assert lit_rl("train", "--config", "example.yaml", "--print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["init_args"]["total_steps"], config["trainer"]["max_time"]) == (100_000, "00:01:00:00")


def test_the_example_algorithm():
    Path("soft_q.py").write_text(examples("docs/architecture.md", "python")[0])
    options = ["--model.env", "CartPole-v1", "--model.total_steps", 100, "--model.temperature", 0.5]
    assert lit_rl("train", "--model", "soft_q.SoftQ", *options, "--run_dir", "run", "--trainer.logger", "false") == 0
    assert lit_rl("train", "--resume", "run", "--model.total_steps", 200) == 0
    assert summary("run")["updates"] == 190
    assert load_policy("run").module.temperature == 0.5
