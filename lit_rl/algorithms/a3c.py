"""Asynchronous advantage actor-critic (Mnih et al. 2016)."""

from typing import Any

from lit_rl.algorithms.a2c import A2C
from lit_rl.envs.make import EnvSpec


class A3C(A2C):
    """A2C's loss with the defaults of the A3C paper. The hogwild strategy supplies the asynchronous workers."""

    def __init__(
        self,
        env: EnvSpec,
        *,
        num_envs: int = 1,
        ent_coef: float = 0.01,
        max_grad_norm: float | None = 40.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, num_envs=num_envs, ent_coef=ent_coef, max_grad_norm=max_grad_norm, **kwargs)
