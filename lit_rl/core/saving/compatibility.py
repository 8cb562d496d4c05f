"""Checks that a checkpoint fits a model's spaces, networks and settings. Every way of loading goes through it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.core import settings
from lit_rl.core.inference import to_device
from lit_rl.core.saving import checkpoint, private_config
from lit_rl.envs.spaces.saved import (
    load_space,
    require_same_features,
    require_same_masks,
    require_same_space,
    save_space,
)
from lit_rl.nn.encoders import CustomEncoder
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.redaction import hide, hide_secrets, withhold
from lit_rl.utils.secrecy import Secrecy
from lit_rl.utils.seeds import globals_kept, seed_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule


def describe(module: RLModule, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a checkpoint of these weights must record for `require_compatible`."""
    features = module.actions.features
    now = {name: value for name, value in module.private_settings.items() if module.hparams.get(name) != value}
    built = {name: value for name, value in module.changes.replaced.items() if hide({name: value}) != {name: value}}
    return {
        **({"doubtful": private_config.Doubtful(now=now, built=built)} if now or built else {}),
        "observation_space": save_space(module.observation_space),
        "action_space": save_space(module.action_space),
        "mask_size": module.layout.mask_size,
        "ignored_mask_method": module.make_env.ignores_mask_method,
        # Lightning lays a caller's overrides over `hyper_parameters` before any hook sees them.
        "settings": {name: module.hparams[name] for name in settings.fixed(type(module)) & module.hparams.keys()},
        "action_features": None if features is None else torch.tensor(features),
        "encoder_output": _encoder_output(module, weights),
    }


def require_compatible(module: RLModule, saved: dict[str, Any], resuming: bool = False, initial: bool = False) -> None:
    """With `initial`, the weights start a new run. That may add or drop action masks, which no weight depends on."""
    own = saved[checkpoint.KEY]
    _require_same_spaces(module, own)
    if own["ignored_mask_method"] and module.make_env.asks_for_masks and module.layout.mask_size and not initial:
        log.warning("This run began without the environment's action_masks(), so it goes on without them.")
        module.make_env.ignores_mask_method, module.layout.mask_size = True, 0
        vars(module).pop("dataset", None)
    if not initial:
        require_same_masks(own["mask_size"], module.layout.mask_size)
    require_same_features(own["action_features"], module.actions.features)
    _require_same_networks(saved["state_dict"], module.state_dict())
    require_same_settings(module, saved, resuming)
    if (before := own["encoder_output"]) is not None:
        after = _encoder_output(module, saved["state_dict"])
        if after is not None and (after.shape != before.shape or (after - before).norm() > 0.02 * before.norm()):
            log.warning("The encoder gives other features than when the checkpoint was saved. Has its code changed?")


def require_clone_fits(module: RLModule, saved: dict[str, Any], shaping: Iterable[str]) -> None:
    """A clone shares only its spaces and the `shaping` settings with the model that starts from it."""
    _require_same_spaces(module, own := saved[checkpoint.KEY])
    settings.require_same(type(module), {name: own["settings"][name] for name in shaping}, module.hparams, False)


def _require_same_spaces(module: RLModule, own: dict[str, Any]) -> None:
    require_same_space("observation", load_space(own["observation_space"]), module.observation_space)
    require_same_space("action", load_space(own["action_space"]), module.action_space)


def require_same_settings(module: RLModule, saved: dict[str, Any], resuming: bool = False) -> None:
    """Compare the settings that may not change, and then the doubtful values behind their placeholders."""
    before = private_config.complete(saved[checkpoint.KEY]["settings"], saved)
    settings.require_same(type(module), hide(before), module.hparams, resuming)
    for name in settings.fixed(type(module)) - (set() if resuming else settings.ONLY_AT_START):
        was, now = (withhold({name: each.get(name)}, Secrecy.DOUBTFUL)[1] for each in (before, module.private_settings))
        if any(was[variable] != now[variable] for variable in was.keys() & now.keys()):
            raise ConfigError(f"The checkpoint has another {name}, which differs in a private value. Keep it.")


def has_changed(module: RLModule, saved: dict[str, Any], names: Iterable[str]) -> bool:
    """Whether any of these settings differs from the checkpoint's, in a doubtful value too if that can be found."""
    before = hide_secrets(private_config.complete(saved["hyper_parameters"], saved))
    return any(before.get(name) not in (module.private_settings.get(name), module.hparams.get(name)) for name in names)


def _require_same_networks(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    """Name the first weight that does not fit, where torch would list them all under a traceback."""
    for name in {**saved, **current}:
        was, now = (list(np.shape(state[name])) if name in state else "absent" for state in (saved, current))
        if was != now:
            raise ConfigError(
                f"The checkpoint's networks differ from this model's: {name} was {was} and is now {now}. Settings that "
                "shape the networks, such as hidden_sizes or the encoder, must stay as they were."
            )


@torch.no_grad()
def _encoder_output(module: RLModule, weights: Mapping[str, Tensor]) -> Tensor | None:
    """The output of the user's encoder, if there is one, for a fixed input and these weights."""
    for prefix, encoder in module.named_modules():
        if isinstance(encoder, CustomEncoder):
            tensors = dict(encoder.named_parameters()) | dict(encoder.named_buffers())
            given = {name: weights.get(f"{prefix}.{name}", own).to(own, copy=True) for name, own in tensors.items()}
            with globals_kept():
                seed_globals(0)
                obs = tuple(to_device(torch.rand(2, *shape, dtype=torch.float32), module) for shape in encoder.shapes)
                try:
                    return torch.func.functional_call(encoder, given, (obs,)).float().cpu().clone()
                except Exception:  # It may take only real observations, and that must not keep a run from being saved.
                    return None
    return None
