"""A graph of a function that runs an agent's networks."""

from collections.abc import Sequence

from torch import Tensor, fx, nn

from lit_rl.core.graph import Graph, Runner, UntraceableError
from lit_rl.core.snapshot import Snapshot


class AgentGraph(Graph):
    """Its state is the agent's tensors and `more_state`. It refuses a function that sets the agent's attributes."""

    def __init__(
        self, function: Runner, agent: nn.Module, more_state: Sequence[Tensor] = (), arrays: bool = False
    ) -> None:
        loose = [value for part in agent.modules() for value in vars(part).values() if isinstance(value, Tensor)]
        super().__init__(function, [*agent.parameters(), *agent.buffers(), *loose, *more_state], arrays)
        self.agent = agent
        self._unread = {child for child in agent.children() if any(True for _ in child.parameters())}
        self._snapshot = Snapshot(agent)

    def is_current(self) -> bool:
        """Whether the parts of the agent that the graph has read are as they were."""
        return self._snapshot.holds()

    def _trace(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        before = Snapshot(self.agent)
        try:
            module = super()._trace(inputs)
        finally:
            if changed := not before.holds():
                before.restore()
        if changed:
            raise UntraceableError("it sets a module's attributes, which a graph would do only once")
        placeholders = module.graph.find_nodes(op="placeholder")
        read = {tensor for tensor, node in zip(self.state, placeholders, strict=False) if node.users}
        self._unread = {child for child in self._unread if read.isdisjoint((*child.parameters(), *child.buffers()))}
        self._snapshot = Snapshot(self.agent, skipped=self._unread)
        return module
