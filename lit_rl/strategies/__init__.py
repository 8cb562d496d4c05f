"""Lightning strategies. Importing this package registers their names."""

from lightning.pytorch.strategies import StrategyRegistry

from lit_rl.strategies.hogwild import HogwildStrategy

StrategyRegistry.register("hogwild", HogwildStrategy, "Workers update one model without locks", override=True)
StrategyRegistry.register("hogwild_spawn", HogwildStrategy, override=True, start_method="spawn")

__all__ = ["HogwildStrategy"]
