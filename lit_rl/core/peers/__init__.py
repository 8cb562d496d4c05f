"""The other processes of a fit: none, ddp's ranks, or hogwild's workers. No other code needs to know which."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from lit_rl.core.peers.ddp import DdpPeers
from lit_rl.core.peers.hogwild import HogwildPeers
from lit_rl.core.peers.single import Peers
from lit_rl.utils.errors import ConfigError


def kind_of_peers(trainer: Trainer) -> type[Peers]:
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy):
        return DdpPeers
    if isinstance(strategy, SingleDeviceStrategy):
        return Peers
    if getattr(strategy, "strategy_name", None) == "hogwild":
        return HogwildPeers
    raise ConfigError(f"{type(strategy).__name__} does not apply here. Set strategy to ddp or hogwild.")
