"""Putting a module's state into a checkpoint, and taking it out again."""

from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch

from lit_rl.core import settings
from lit_rl.core.saving import checkpoint, compatibility, private_config
from lit_rl.core.trainer import loop
from lit_rl.utils.errors import ConfigError, NotFiniteError
from lit_rl.utils.packing import pack, unpack
from lit_rl.utils.redaction import hide, reveal
from lit_rl.utils.seeds import get_globals, set_globals
from lit_rl.utils.specs import UNSAVED, class_path

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

FORM = "way to step environments"


@runtime_checkable
class Resumable(Protocol):
    """Any attribute of a module that has these methods is saved with the run, though not with the policy."""

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...


def save(module: RLModule, saved: dict[str, Any]) -> None:
    weights_only, reporter = "optimizer_states" not in saved, module.reporter
    if weights_only and module.has_trainer:
        loop.average_weights(module.trainer, saved)
    reporter.check_losses(module.env_steps)
    moments = [value for each in saved.get("optimizer_states", []) for value in each["state"].values()]
    tensors = chain(saved["state_dict"].values(), *(state.values() for state in moments))
    if not all(each.isfinite().all() for each in tensors if isinstance(each, torch.Tensor)):
        raise NotFiniteError(
            f"The weights are not finite at {module.env_steps:,} environment steps, so none are saved."
        )
    own = saved[checkpoint.KEY] = {
        "format": checkpoint.FORMAT,
        "algorithm": class_path(type(module)),
        **compatibility.describe(module, saved["state_dict"]),
        "checksums": True,
        "env_steps": module.env_steps,
        "longest_episode": reporter.episodes.longest,
        "eval_return": reporter.latest.get("eval/return"),
        "eval_seed": module.eval_seed,
        "evaluators": pack([module.eval_envs.get_state(), module.test_envs.get_state()]),
    }
    if not weights_only:
        as_built = hide(module.private_settings | module.changes.replaced)  # all together, as in `hparams`
        state = {
            "fixed": _fixed_settings(module),
            "seed": module.run_seed,
            "rng": module.rng.bit_generator.state,
            "globals": get_globals(),
            "replaced_settings": {name: as_built[name] for name in module.changes.replaced},
            "parts": {name: part.get_state() for name, part in _parts(module).items()},
        }
        first, *others = pack(module.peers.gather_on_first(state))
        own["training"] = first | {"other_ranks": others}


def load(module: RLModule, saved: dict[str, Any]) -> None:
    """In a fit, resume the run. Otherwise take only what evaluating the weights needs."""
    own = checkpoint.own_part(saved)
    compatibility.require_compatible(module, saved, resuming := loop.is_fitting(module))
    module.weights_from = "checkpoint"
    module.reporter.episodes.longest = own["longest_episode"]
    if own["eval_seed"] is not None:
        module.eval_seed = own["eval_seed"]
    if resuming:
        _resume(module, saved)
    else:
        module.reporter.loaded_steps = own["env_steps"]
        for evaluator, state in zip((module.eval_envs, module.test_envs), unpack(own["evaluators"]), strict=False):
            own_assignments = evaluator.assignments  # What `set_attr` has set on this model comes last, and so wins.
            evaluator.set_state(state)
            evaluator.assignments += own_assignments


def _resume(module: RLModule, saved: dict[str, Any]) -> None:
    first, peers = checkpoint.training_state(saved), module.peers
    if len(states := [first, *first["other_ranks"]]) != peers.size:
        raise ConfigError(
            f"A run must resume with its own number of ddp ranks, {len(states)}, not {peers.size}. To change that, "
            "start a new run with init_from."
        )
    state = unpack(states[peers.rank if peers.size > 1 else 0])
    if state["fixed"][FORM] == "apart":  # A run goes on in the form that it began with.
        module.make_env.prefers_batched = False
    elif module.make_env.vector_package == "gymnasium":  # Its tasks keep nothing that single copies would lose.
        state["fixed"][FORM] = _fixed_settings(module)[FORM]
    for name, value in _fixed_settings(module).items():
        if (before := state["fixed"][name]) != value:
            raise ConfigError(f"A run must resume with its own {name}, {before}, not {value}.")
    steps, last_settings = saved[checkpoint.KEY]["env_steps"], saved["hyper_parameters"]
    _repeat_changes(module, saved, state["replaced_settings"])
    warm_up, warm_up_before = module.hparams.get("learning_starts"), state["parts"]["dataset"].get("learning_starts")
    if warm_up not in (None, warm_up_before, last_settings.get("learning_starts")) and steps > warm_up_before:
        raise ConfigError(f"The run's warm-up is over, so learning_starts must stay {warm_up_before}.")
    if module.total_steps < min(steps, last_settings["total_steps"]):
        raise ConfigError(f"total_steps counts from the run's start, so it must exceed the {steps:,} already taken.")
    module.run_seed, module.rng.bit_generator.state, module.changes.pending = state["seed"], state["rng"], True
    set_globals(state["globals"])
    for name, part in _parts(module).items():
        if name in state["parts"]:
            part.set_state(state["parts"][name])
    if compatibility.has_changed(module, saved, settings.TASK):
        module.reporter.episodes.forget_returns()  # They would count towards `stop_at_return`.


def _repeat_changes(module: RLModule, saved: dict[str, Any], replaced: dict[str, Any]) -> None:
    """A setting that a callback changed keeps its last value, unless the new model was built with another one."""
    last = private_config.complete(saved["hyper_parameters"], saved)
    for name, as_built in private_config.complete(replaced, saved, "built").items():
        built_alike = as_built in (module.private_settings.get(name, as_built), module.hparams.get(name, as_built))
        if built_alike and UNSAVED not in str(last[name]):
            module.changes.assign(name, reveal({name: last[name]})[name])


def _parts(module: RLModule) -> dict[str, Resumable]:
    """The dataset reads the first two as it is restored."""
    first = {"clock": module.clock, "envs": module.envs, "dataset": module.dataset}
    named = first | {"learning_rates": module.changes.learning_rates} | vars(module) | dict(module.named_modules())
    return {name: part for name, part in named.items() if isinstance(part, Resumable)}


def _fixed_settings(module: RLModule) -> dict[str, Any]:
    """What a resume may not change, beyond what `compatibility` compares."""
    as_one = module.make_env.is_batched(module.num_envs)
    return {
        "algorithm": type(module).__name__,
        "optimizer": type(module.build_optimizer([torch.nn.Parameter()], lr=1.0)).__name__,
        "kind of batch": type(module.dataset).__name__,
        FORM: "as one" if as_one else "apart",
    }
