"""Starting a new run from the weights of another."""

import re
from typing import TYPE_CHECKING

import torch

from lit_rl.core import cloning
from lit_rl.core.saving import checkpoint, compatibility
from lit_rl.core.steps import Follow
from lit_rl.nn.networks import follow
from lit_rl.utils.errors import ConfigError, blamed_on_settings
from lit_rl.utils.redaction import reveal

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

FROM_A_CLONE = re.compile(r"anchor\.|preprocess\..*\.held$")
NO_CLONE = "clone_coef needs a run of BC as init_from."


def load(module: RLModule, source: str) -> None:
    """From a run of the same algorithm, all networks. From a clone, the policy and the anchor that holds it."""
    saved = checkpoint.read(checkpoint.find_policy(reveal(source)))
    weights = {name: value for name, value in saved["state_dict"].items() if not FROM_A_CLONE.match(name)}
    if module.anchor is None:
        compatibility.require_compatible(module, saved | {"state_dict": weights}, initial=True)
        module.load_state_dict(weights)
        return
    if not cloning.is_clone(saved):
        raise ConfigError(NO_CLONE)
    compatibility.require_clone_fits(module, saved, cloning.SHAPING)
    with blamed_on_settings("The clone does not fit this model's networks"), torch.no_grad():
        module.preprocess.load_state_dict(cloning.part_of(weights, "preprocess."), strict=False)
        module.preprocess.hold_what_has_varied()  # The clone would otherwise see other inputs than it was trained on.
        module.anchor.take(weights)
        module.start_from_clone(weights)
    for step in module.update_steps():
        if isinstance(step, Follow):
            follow(step.target, step.source, 1.0)
