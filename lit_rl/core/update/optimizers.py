"""Building optimizers."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from lit_rl.graph.optimizer import disable_fused_unscaling, is_contiguous
from lit_rl.utils.errors import ConfigError, blamed_on_settings


def make_optimizer(build: Callable[..., Optimizer], parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    if "lr" in getattr(build, "keywords", {}):
        raise ConfigError("Set the optimizer's lr through learning_rate, not in its init_args.")
    with blamed_on_settings("The optimizer cannot be built"):
        optimizer = build(list(parameters), lr=lr)
    if isinstance(optimizer, LBFGS):
        raise ConfigError("LBFGS needs to evaluate one loss many times, which an update does not offer. Use Adam.")
    for group in optimizer.param_groups:
        # Fused Adam is the fastest on the CPU. On a GPU, `None` lets torch choose.
        on_cpu = all(parameter.is_cpu for parameter in group["params"])
        if on_cpu and type(optimizer) in (Adam, AdamW) and group["fused"] is None and not group["foreach"]:
            group["fused"] = True
    unfuse_if_strided(optimizer)
    disable_fused_unscaling(optimizer)
    optimizer.register_load_state_dict_pre_hook(_keep_settings)
    optimizer.register_load_state_dict_post_hook(unfuse_if_strided)
    return optimizer


def unfuse_if_strided(optimizer: Optimizer) -> None:
    """Turn fusing off for strided tensors. On the CPU, a fused step ignores strides and pairs the wrong elements."""
    if not is_contiguous(optimizer):
        for group in optimizer.param_groups:
            if group.get("fused"):
                group["fused"] = None


def replace_gradients(parameters: Iterable[Tensor], change: Callable[[list[Tensor]], list[Tensor]]) -> None:
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    for parameter, gradient in zip(gradients, change(list(gradients.values())), strict=True):
        parameter.grad = gradient


def _keep_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """On resume the state comes from the checkpoint and the settings from the config, which may override them."""
    return saved | {"param_groups": optimizer.state_dict()["param_groups"]}
