"""Lightning strategies. Importing this package registers their names."""

from lightning.pytorch.strategies import StrategyRegistry

from lit_rl.strategies.hogwild import HogwildStrategy

HogwildStrategy.register_strategies(StrategyRegistry)

__all__ = ["HogwildStrategy"]
