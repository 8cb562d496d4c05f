"""Where a run stands, and how a checkpoint carries that to the next process."""

import copy
from abc import abstractmethod
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import torch

from lit_rl.core import settings
from lit_rl.core.agent import Agent
from lit_rl.core.saving import checkpoint, compatibility
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.reporting import Reporter
from lit_rl.core.update import ranks
from lit_rl.data.datasets import ExperienceDataset, alone
from lit_rl.envs.make import EnvSpec
from lit_rl.nn.noise import GaussianNoise
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, NotFiniteError
from lit_rl.utils.packing import pack, unpack
from lit_rl.utils.redaction import reveal
from lit_rl.utils.seeds import Stream, get_globals, seed_for, seed_globals, set_globals
from lit_rl.utils.specs import UNSAVED, class_path


@runtime_checkable
class Resumable(Protocol):
    """Any attribute of a module that has these methods is saved with the run, though not with the policy."""

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...


def _is_part(value: Any) -> bool:
    """Some parts share their name with the setting that picks them, as `critic` and `noise` do."""
    return isinstance(value, torch.nn.Module | GaussianNoise)


class Run(Agent):
    """An agent with experience: its dataset, counters and random generators."""

    fit_attributes: ClassVar[tuple[str, ...]] = ()  # those that hold the resources of a fit

    def __init__(self, env: EnvSpec, **kwargs: Any) -> None:
        super().__init__(env, **kwargs)
        self._seed = int(torch.randint(2**62, ()))  # from torch's generator, so `seed_everything` fixes the whole run
        self.rng = np.random.default_rng(seed_for(self._seed, Stream.AGENT))
        self.reporter = Reporter()
        self._evaluated_at = self._evaluated_updates = 0
        self._settings, self._settings_changed = dict(self.hparams), False
        self._replaced_settings: dict[str, Any] = {}  # those that have changed since the model was built, as they were
        for name, default in settings.built_in(type(self)).items():
            if isinstance(default, bool) and name in self.hparams:
                checks.switch(name, self.hparams[name])
        self._least_progress = 0.0

    @abstractmethod
    def make_dataset(self) -> ExperienceDataset:
        """The stream of batches."""

    @cached_property
    def dataset(self) -> ExperienceDataset:
        return self.make_dataset()

    @property
    def env_steps(self) -> int:
        return self.dataset.env_steps

    @property
    def updates(self) -> int:
        return self.reporter.updates

    @property
    def progress(self) -> float:
        """From 0 to 1, for exploration schedules. It never falls, even when a resume raises `total_steps`."""
        return max(self._least_progress, self.dataset.env_steps / self.total_steps)

    def training_seed(self) -> np.random.SeedSequence:
        return seed_for(self._seed, Stream.TRAINING_ENVS, self.env_steps, self.global_rank)

    def evaluation_seed(self) -> np.random.SeedSequence:
        return seed_for(self._seed, Stream.EVALUATION_ENVS)

    def _join_ranks(self) -> None:
        count = ranks.rank_count(self.trainer)
        new_to_it = count != self.dataset.ranks and self.trainer.ckpt_path is None
        self.dataset.owns_episodes = True
        self.dataset.join(count, ranks.gather if count > 1 else alone)
        for normalizer in ranks.normalizers_of(self):
            normalizer.gather = ranks.gather_rows if count > 1 else None
        if count > 1 and new_to_it:
            self._seed = ranks.gather(self._seed)[0]
            self._branch_off()
            seed_globals(int(self.rng.integers(2**32)), devices=True)

    def _branch_off(self) -> None:
        """Explore apart from the other processes, which start as copies of this one."""
        self.rng = np.random.default_rng(seed_for(self._seed, Stream.AGENT, self.env_steps, self.global_rank))
        self.dataset.owns_episodes = self.global_rank == 0

    def check_inputs(self, resuming: bool) -> None:
        """Refuse now what a fit would refuse as it starts: a replay that is too large, or weights that do not fit."""
        self.dataset.ready()
        if not resuming:
            self.load_initial_weights()

    def load_initial_weights(self) -> None:
        """Those of `init_from`, unless the run has begun."""
        if self.init_from is not None and not self.env_steps:
            saved = checkpoint.read(checkpoint.find_policy(reveal(self.init_from)))
            compatibility.require_compatible(self, saved, initial=True)
            self.load_state_dict(saved["state_dict"])

    def with_weights(self, weights: dict[str, torch.Tensor]) -> Self:
        """A copy that acts by other weights. It has no experience and no environments."""
        left_out = {id(vars(self).get(name)): None for name in ("dataset", "make_env", *self.fit_attributes)}
        twin = copy.deepcopy(self, left_out)
        twin.load_state_dict(weights)
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_hparams", ()) and not settings.is_being_built(self) and not _is_part(value):
            value = settings.checked_change(self, name, value)
            if name == "total_steps":
                self._least_progress = self.progress
            self._replaced_settings.setdefault(name, self._settings[name])
            self._set_hparams({name: value})
            self._settings[name] = vars(self)["_hparams_initial"][name] = self.hparams[name]
            self._settings_changed = True
        super().__setattr__(name, value)

    def heed_settings(self) -> None:
        """Take up whatever has changed since the last call, in the model's attributes or in its `hparams`."""
        if self.hparams != self._settings:
            for name, value in list(self.hparams.items()):
                if self._settings.setdefault(name, value) != value:
                    self.hparams[name] = self._settings[name]  # in case it is refused
                    setattr(self, name, value)
        if self._settings_changed:
            self.take_up_settings()
            self._settings_changed = False

    def take_up_settings(self) -> None:
        """Bring whatever was derived from the settings up to date with them."""
        if self.reward_normalizer is not None:
            self.reward_normalizer.gamma = self.gamma
        self.dataset.take_up_settings()

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        self.reporter.check_losses(self.env_steps)
        moments = [value for each in saved.get("optimizer_states", []) for value in each["state"].values()]
        tensors = chain(saved["state_dict"].values(), *(state.values() for state in moments))
        if not all(each.isfinite().all() for each in tensors if isinstance(each, torch.Tensor)):
            raise NotFiniteError(
                f"The weights are not finite at {self.env_steps:,} environment steps, so none are saved."
            )
        own = saved[checkpoint.KEY] = {
            "format": checkpoint.FORMAT,
            "algorithm": class_path(type(self)),
            **compatibility.describe(self, saved["state_dict"]),
            "checksums": True,
            "env_steps": self.env_steps,
            "longest_episode": self.reporter.episodes.longest,
            "eval_return": self.reporter.latest.get("eval/return"),
        }
        if "optimizer_states" in saved:  # absent from a weights-only checkpoint
            state = {
                "fixed": self._fixed_settings(),
                "seed": self._seed,
                "rng": self.rng.bit_generator.state,
                "globals": get_globals(),
                "progress": self.progress,
                "evaluated_at": self._evaluated_at,
                "evaluated_updates": self._evaluated_updates,
                "replaced_settings": self._replaced_settings,
                "parts": {name: part.get_state() for name, part in self._parts().items()},
            }
            together = ranks.rank_count(self._trainer) > 1 and torch.distributed.is_initialized()
            first, *others = pack(ranks.gather_on_first(state) if together else [state])
            own["training"] = first | {"other_ranks": others}

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        checkpoint.own_part(saved)
        compatibility.require_compatible(self, saved, resuming := loop.is_fitting(self))
        self.reporter.episodes.longest = saved[checkpoint.KEY]["longest_episode"]
        if not resuming:
            return
        first = checkpoint.training_state(saved)
        states, count = [first, *first["other_ranks"]], ranks.rank_count(self.trainer)
        if len(states) != count:
            raise ConfigError(
                f"A run must resume with its own number of ddp ranks, {len(states)}, not {count}. To change that, "
                "start a new run with init_from."
            )
        state = unpack(states[self.global_rank if count > 1 else 0])
        for name, value in self._fixed_settings().items():
            if (before := state["fixed"][name]) != value:
                raise ConfigError(f"A run must resume with its own {name}, {before}, not {value}.")
        steps, last_settings = saved[checkpoint.KEY]["env_steps"], saved["hyper_parameters"]
        for name, as_built in state["replaced_settings"].items():  # A callback's changes last, unless overridden.
            if self.hparams.get(name) == as_built and UNSAVED not in str(last_settings[name]):
                setattr(self, name, last_settings[name])
        warm_up, warm_up_before = self.hparams.get("learning_starts"), state["parts"]["dataset"].get("learning_starts")
        if warm_up not in (None, warm_up_before, last_settings.get("learning_starts")) and steps > warm_up_before:
            raise ConfigError(f"The run's warm-up is over, so learning_starts must stay {warm_up_before}.")
        if self.total_steps < min(steps, last_settings["total_steps"]):
            raise ConfigError(
                f"total_steps counts from the run's start, so it must exceed the {steps:,} already taken."
            )
        self._seed, self._least_progress, self._evaluated_at = state["seed"], state["progress"], state["evaluated_at"]
        self.rng.bit_generator.state, self._evaluated_updates = state["rng"], state["evaluated_updates"]
        self._settings_changed = True
        set_globals(state["globals"])
        for name, part in self._parts().items():
            if name in state["parts"]:
                part.set_state(state["parts"][name])

    def _parts(self) -> dict[str, Resumable]:
        named = {"dataset": self.dataset} | vars(self) | dict(self.named_modules())
        return {name: part for name, part in named.items() if isinstance(part, Resumable)}

    def _fixed_settings(self) -> dict[str, Any]:
        """What a resume may not change, beyond what `compatibility` compares."""
        as_one = self.make_env.own_vector_form() and not self.subprocesses
        return {
            "algorithm": type(self).__name__,
            "optimizer": type(self.build_optimizer([torch.nn.Parameter()], lr=1.0)).__name__,
            "kind of batch": type(self.dataset).__name__,
            "way to step environments": "as one" if as_one else "apart",
        }
