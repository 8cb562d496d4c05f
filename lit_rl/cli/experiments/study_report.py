"""Which settings mattered in a study, and a figure of its search."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.cli.experiments.figures import saved_figure
from lit_rl.cli.experiments.groups import brief
from lit_rl.cli.experiments.search_space import Choices
from lit_rl.cli.experiments.study import Study

FEWEST_TRIALS = 10  # With fewer, importances are only noise.
ACROSS = 3
LOOKS: dict[str, Any] = {
    "complete": {"color": "C0"},
    "pruned": {"color": "0.65", "marker": "v"},
    "failed": {"color": "C3", "marker": "x"},
    "starting settings": {"color": "C1", "marker": "*", "s": 130},
}


def importances(study: Study) -> dict[str, float]:
    """Each setting's share in what sets the best quarter of the trials apart, by PED-ANOVA, the largest first.

    Optuna would leave out the trials that were pruned or failed, which say the most. So it is given the ranks of all.
    """
    optuna, space = study.optuna, study.distributions
    ranked = [trial for trial in study.finished() if trial.params.keys() == space.keys()]
    if len(ranked) < FEWEST_TRIALS:
        return {}
    ranks = optuna.create_study()
    for rank, trial in enumerate(ranked):
        ranks.add_trial(optuna.trial.create_trial(params=trial.params, distributions=space, value=rank))
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return dict(optuna.importance.get_param_importances(ranks, evaluator=evaluator))


def draw_search(study: Study, shares: dict[str, float], path: Path) -> None:
    """The scores in the order of the trials, and then against each setting. A failed trial is drawn at the bottom."""
    trials = sorted(study.finished(), key=lambda trial: trial.number)
    kinds = np.array([_kind(study, trial) for trial in trials])
    scores = np.array([math.nan if "failure" in trial.user_attrs else _score(trial) for trial in trials])
    shown = np.where(np.isnan(scores), np.nanmin(scores), scores)
    names = list(shares or study.problem.space)
    down = 1 + math.ceil(len(names) / ACROSS)
    with saved_figure(path, 11, 2.7 * down) as figure:
        history, numbers = figure.add_subplot(down, ACROSS, (1, ACROSS)), np.array([trial.number for trial in trials])
        _scatter(history, numbers, shown, kinds)
        whole = np.where([trial.state == study.states.COMPLETE for trial in trials], scores, math.nan)
        history.step(numbers, np.fmax.accumulate(whole), where="post", label="best so far", zorder=0)
        history.set(xlabel="trial", ylabel="last eval/return")
        history.locator_params(axis="x", integer=True)
        figure.legend(loc="outside upper center", ncols=len(LOOKS) + 1, fontsize="small")
        for at, name in enumerate(names, ACROSS + 1):
            axes, part = figure.add_subplot(down, ACROSS, at, sharey=history), study.problem.space[name]
            values = [study.changes(trial).get(name, study.problem.start[name]) for trial in trials]
            if isinstance(part, Choices):
                labels = list(dict.fromkeys(map(brief, [*part.values, *values])))
                values = [labels.index(brief(value)) for value in values]
                axes.set_xticks(range(len(labels)), labels, fontsize="small")
            else:
                values = [value if isinstance(value, int | float) else math.nan for value in values]
                if part.log:
                    axes.set_xscale("log")
                    axes.xaxis.set_major_formatter("{x:g}")
                    axes.xaxis.set_minor_formatter("")
            _scatter(axes, np.array(values), shown, kinds)
            axes.set_xlabel(f"{name} (importance {shares[name]:.0%})" if shares else name)


def _score(trial: Any) -> float:
    return float(trial.intermediate_values[trial.last_step] if trial.value is None else trial.value)


def _kind(study: Study, trial: Any) -> str:
    if trial.user_attrs.get("first"):
        return "starting settings"
    return "failed" if "failure" in trial.user_attrs else trial.state.name.lower()


def _scatter(axes: Any, x: np.ndarray, scores: np.ndarray, kinds: np.ndarray) -> None:
    for kind, look in LOOKS.items():
        if (chosen := kinds == kind).any():
            axes.scatter(x[chosen], scores[chosen], label=kind, **{"s": 22} | look)
