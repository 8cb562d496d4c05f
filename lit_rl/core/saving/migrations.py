"""Upgrading the checkpoints of earlier releases. Each migration moves a checkpoint on by one format, in place."""

from typing import Any

import numpy as np

from lit_rl.envs.generators import encode_states
from lit_rl.utils.packing import pack, unpack

_REINFORCE_NAMES = {
    "policy.tower.": "net.actor.",
    "policy.head.": "net.policy.",
    "value.tower.": "net.critic.",
    "value.output.": "net.value.",
    "lagged_policy.tower.": "lagged_policy.actor.",
    "lagged_policy.head.": "lagged_policy.policy.",
}


def _rename_reinforce_weights(weights: dict[str, Any]) -> None:
    """The order of each optimizer's parameters is the same under the new names."""
    for name in list(weights) if "policy.head.output.weight" in weights else ():
        for old, new in _REINFORCE_NAMES.items():
            if name.startswith(old):
                weights[new + name.removeprefix(old)] = weights.pop(name)


def _settings_of_2(settings: dict[str, Any]) -> dict[str, Any]:
    """What that release did, where its saved settings leave it to a default that has since changed."""
    kept: dict[str, Any] = {}
    if "learning_starts" in settings:
        kept["exploration_persistence"] = 1
        if settings["learning_starts"] is None and settings["total_steps"] > 10_000:
            kept["learning_starts"] = 1_000
    if settings["subprocesses"]:
        kept["subprocesses"] = "each"
    if "exploration_fraction" in settings:
        kept["cut_returns"] = False
    if "dueling" in settings and settings.get("target_update_interval") is None and settings["tau"] == 1:
        kept["target_update_interval"] = min(max(int(settings["total_steps"] // 200), 1), 2_000)
    if "n_epochs" in settings and settings.get("n_steps") is None:
        kept["n_steps"] = min(max(int(settings["total_steps"] // (10 * settings["num_envs"])), 1), 2_048)
    return kept


def _from_2(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for weights in filter(None, map(saved.get, ("state_dict", "current_model_state"))):
        _rename_reinforce_weights(weights)
    own["migrated_settings"] = _settings_of_2(saved["hyper_parameters"])
    saved["hyper_parameters"].update(own["migrated_settings"])
    own.setdefault("action_features", None)
    own |= {"evaluators": [], "encoder_output": None, "longest_episode": 0, "settings": dict(saved["hyper_parameters"])}
    own["ignored_mask_method"] = not own["mask_size"]  # That release read masks only from `info`.
    own["eval_seed"] = own.get("training", {}).get("seed")
    if "training" not in own:
        return
    first = own["training"]
    for state in (first, *first.setdefault("other_ranks", [])):
        parts, state["replaced_settings"] = state["parts"], {}
        dataset, reporter = parts["dataset"], parts["reporter"]
        reporter.setdefault("outbox", [])
        reporter["episodes"]["longest"], reporter["custom"] = 0, []
        score, evaluated_at = reporter["latest"].get("eval/return"), state.pop("evaluated_at")
        reporter["best"] = None if score is None else (score, evaluated_at, score)
        updates, progress = reporter.pop("updates"), state.pop("progress")
        counts = dataset.pop("env_steps"), updates
        parts["clock"] = {"counts": counts, "evaluated_at": (evaluated_at, updates), "progress": progress}
        parts["envs"] = {"assignments": [], "collector": dataset.pop("collector"), "action": dataset.pop("action")}
        if "reward_normalizer" in parts:
            parts["reward_normalizer"] = {"sums": parts["reward_normalizer"]}
        dataset["gamma"] = saved["hyper_parameters"]["gamma"]
        if "replay" in dataset:
            dataset.setdefault("drawn", None)
        history = (parts["envs"]["collector"] or {}).get("history", {})
        if "own" in history:
            history |= {"seed": 0, "idle": pack(np.zeros(0, np.int64)), "layers": [{"own": history.pop("own")}]}
        for start in history.get("starts", []):
            carryover = start.pop("carryover")
            start |= {"generators": encode_states(unpack(carryover["generators"])), "own": carryover["own"]}


MIGRATIONS = {2: _from_2}
