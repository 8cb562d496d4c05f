"""Improving on a cloned policy without losing it first."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from lit_rl.core.saving import checkpoint, private_config
from lit_rl.nn.actor_critic import ActorCritic
from lit_rl.nn.distributions import Distribution
from lit_rl.nn.preprocess import Observation
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import reveal

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

# A run that starts from a clone takes these from it, since they give its weights their meaning.
SHAPING = ("hidden_sizes", "activation", "encoder", "frame_stack", "observe_action", "normalize_observations")
DEFAULT_COEF = 3.0
LAST_SHARE = 0.003  # of the coefficient, which falls geometrically over the run
LEAST_LOG_STD = -1.6  # A clone of a deterministic controller would not explore at all.
MARGIN = 0.02  # by which the clone's action is to lead, in normalised values


def is_clone(saved: Mapping[str, Any]) -> bool:
    return "held_out" in saved["hyper_parameters"]


def settings_of_clone(init_from: str | None, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a clone decides. None are if it cannot be read, as may be so when a run is resumed."""
    saved = None
    with suppress(ConfigError):
        saved = checkpoint.read(checkpoint.find_policy(reveal(init_from))) if init_from else None
    if saved is None or not is_clone(saved) or "held_out" in defaults:
        return {}
    own = private_config.complete(saved["hyper_parameters"], saved)
    if own["recurrent"]:
        raise ConfigError("A recurrent clone can only be trained further by BC. Clone with frame_stack instead.")
    taken = {name: own[name] for name in SHAPING if _as_list(given[name]) == _as_list(defaults[name])}
    return taken | ({"clone_coef": DEFAULT_COEF} if given["clone_coef"] is None else {})


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


class Anchor(nn.Module):
    """The clone, frozen, and the penalties that hold a policy near it while a new critic is still wrong."""

    weight: Tensor

    def __init__(self, module: RLModule, coef: float) -> None:
        super().__init__()
        self.coef, self.masked = coef, bool(module.layout.mask_size)
        self.net = ActorCritic(module.trunk, module.actions, 0, 0.0, critic=False).requires_grad_(False).eval()
        self.register_buffer("weight", torch.tensor(coef))

    def follow_schedule(self, progress: float) -> None:
        self.weight.fill_(self.coef * LAST_SHARE**progress)

    def take(self, weights: Mapping[str, Tensor]) -> None:
        """Load the weights of a `BC`."""
        self.net.load_state_dict(part_of(weights, "net."))
        if self.net.policy.log_std is not None:
            self.net.policy.log_std.clamp_(min=LEAST_LOG_STD)

    def policy(self, obs: Observation) -> Distribution:
        return self.net.distribution(obs, self.weight, obs[-1] if self.masked else None)[0]

    def on_actions(self, obs: Observation, action: Tensor) -> Tensor:
        return self.weight * (action - self.policy(obs).mode.clamp(-1, 1)).square().sum(-1).mean()

    def on_values(self, obs: Observation, values: Tensor) -> Tensor:
        """The large-margin loss of DQfD (Hester et al. 2018). It weighs less, since other actions are seldom tried."""
        chosen = self._chosen(obs, values)
        return 0.1 * self.weight * ((values + MARGIN * ~chosen).amax(-1) - values.where(chosen, 0.0).sum(-1)).mean()

    def favour(self, obs: Observation, values: Tensor) -> Tensor:
        """Values with a bonus on the clone's action, so that their noise alone does not change the policy."""
        return values + 0.1 * self.weight.sqrt() * self._chosen(obs, values)

    def _chosen(self, obs: Observation, values: Tensor) -> Tensor:
        return torch.arange(values.shape[-1], device=values.device) == self.policy(obs).mode[..., None]

    def on_log_probs(self, obs: Observation, action: Tensor, log_prob: Tensor) -> Tensor:
        """For each step, an estimate of the KL divergence that is robust to actions that the clone would never play."""
        return self.weight * smooth_l1_loss(log_prob, self.policy(obs).log_prob(action), reduction="none")


def part_of(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


@torch.no_grad()
def copy_clone(weights: Mapping[str, Tensor], network: Any, head: str, rows: slice, scale: float = 1.0) -> None:
    """Give a network the clone's trunk, and one of its heads as some rows of the output layer. The others become 0."""
    network.trunk.load_state_dict(part_of(weights, "net.actor.trunk."))
    for name, parameter in network.output.named_parameters():
        parameter.zero_()[rows] = scale * weights[f"{head}.{name}"].to(parameter)
