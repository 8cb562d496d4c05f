"""A policy as one stateless torch module, and as the files that run it without lit_rl."""

import io
import math
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.core.module import RLModule
from lit_rl.envs.spaces.compound_actions import CompoundActions
from lit_rl.envs.spaces.nesting import walk
from lit_rl.utils.errors import blamed_on_settings, import_extra
from lit_rl.utils.files import replacing

FAILURE = "torch cannot export this policy. In an encoder of your own, write x.shape[0] for len(x)"


def _as_tensor(values: Any, dtype: Any = None) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    return tensor if dtype is None else tensor.to(getattr(torch, np.dtype(dtype).name))


# The NumPy functions that decode actions, for tensors.
_TENSORS = SimpleNamespace(asarray=_as_tensor, minimum=torch.minimum, maximum=torch.maximum, concatenate=torch.cat)


class PortablePolicy(nn.Module):
    """`Policy` as a stateless module on batches of tensors, which torch can export.

    It takes each leaf of the raw observation, the action mask if there is one, and `state` if the policy needs one. It
    gives each leaf of the action in the environment's units, and the next state. A row of zeros starts an episode.
    """

    def __init__(self, module: RLModule) -> None:
        super().__init__()
        self.module, self.layout, self.decoder = module, module.layout, CompoundActions(module.action_space)
        self.earlier = module.frames.size - 1
        sizes = [math.prod(leaf.shape or ()) for leaf in self.layout.leaves]
        # The parts of `state`: the memory, whether a frame has been seen, each leaf's earlier frames, the last action.
        self.widths = [module.memory_size, int(self.earlier > 0), *(self.earlier * size for size in sizes)]
        self.widths += sizes[len(self.layout.parts) :]
        self.stateful = sum(self.widths) > 0

    def examples(self) -> dict[str, Tensor]:
        """A batch of two of each input, by name."""
        inputs = {
            _name("observation", path): torch.from_numpy(np.stack([leaf.sample(), leaf.sample()]))
            for path, leaf in self.layout.parts
        }
        inputs |= {"action_mask": torch.ones(2, self.layout.mask_size).bool()} if self.layout.mask_size else {}
        return inputs | ({"state": torch.zeros(2, sum(self.widths))} if self.stateful else {})

    def output_names(self) -> list[str]:
        return [_name("action", path) for path, _ in walk(self.decoder.space)] + ["next_state"] * self.stateful

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        module, given, leaves = self.module, len(self.layout.parts), len(self.layout.leaves)
        state = inputs[-1] if self.stateful else torch.zeros(inputs[0].shape[0], 1)[:, :0]
        memory, started, *kept = state.split(self.widths, dim=1)
        obs, masks = [*inputs[:given], *kept[leaves:]], inputs[given : given + bool(self.layout.mask_size)]
        remembered = []
        if self.earlier:
            obs = [_stack(frame, before, started, self.earlier) for frame, before in zip(obs, kept, strict=False)]
            masks = tuple(mask[:, None] for mask in masks)
            remembered = [torch.ones_like(started), *(stack[:, 1:].flatten(1).float() for stack in obs)]
        seen = module.preprocess((*obs, *masks), torch.float32)
        action, memory = module.act(seen, memory) if module.has_memory else (module.act(seen), memory)

        if self.layout.sees_action:
            remembered += [_as_tensor(leaf, np.float32) for leaf in module.actions.as_input(action, _TENSORS)]
        outputs = self.decoder.decode(module.actions.played(action, _TENSORS), _TENSORS)
        if self.stateful:
            outputs.append(torch.cat([part for part in (memory, *remembered) if part.shape[1]], dim=1))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _stack(frame: Tensor, before: Tensor, started: Tensor, earlier: int) -> Tensor:
    flat = frame.reshape(frame.shape[0], 1, -1)
    frames = torch.where(started[:, :, None] > 0, before.unflatten(1, (earlier, -1)), flat.float())
    return torch.cat([frames.to(frame.dtype), flat], dim=1).reshape(-1, earlier + 1, *frame.shape[1:])


def _name(root: str, path: tuple[Any, ...]) -> str:
    return ".".join(map(str, (root, *path)))


class TracedPolicy:
    """A policy traced once, to write in either format. The module becomes float32, and loses unused weights."""

    def __init__(self, module: RLModule) -> None:
        policy = PortablePolicy(module.float()).eval().requires_grad_(False)
        self.examples, self.output_names = policy.examples(), policy.output_names()
        self._shapes = (({0: torch.export.Dim("batch")},) * len(self.examples),)
        inputs = tuple(self.examples.values())
        with warnings.catch_warnings(action="ignore"), blamed_on_settings(FAILURE):
            _empty_unused_weights(policy, torch.export.export(policy, inputs, dynamic_shapes=self._shapes))
            self._program = torch.export.export(policy, inputs, dynamic_shapes=self._shapes)
        for node in self._program.graph.nodes:
            node.meta.pop("stack_trace", None)  # Its paths would show the user's name and folders.

    def write(self, path: Path) -> None:
        """ONNX if the path ends in `.onnx`, and otherwise a `torch.export` archive."""
        if onnx := path.suffix == ".onnx":
            import_extra("onnxscript", "export")
        with warnings.catch_warnings(action="ignore"), blamed_on_settings(FAILURE):
            content = self._as_onnx() if onnx else self._as_archive()
        with replacing(path) as partial:
            partial.write_bytes(content)

    def _as_onnx(self) -> bytes:
        names: Any = {"input_names": list(self.examples), "output_names": self.output_names}
        converted: Any = torch.onnx.export(self._program, dynamic_shapes=self._shapes, verbose=False, **names)
        for node in converted.model.graph:
            node.metadata_props.clear()
        return converted.model_proto.SerializeToString()

    def _as_archive(self) -> bytes:
        torch.export.save(self._program, file := io.BytesIO())
        return file.getvalue()


def _empty_unused_weights(policy: nn.Module, program: torch.export.ExportedProgram) -> None:
    """Drop the weights that acting does not read, such as those of critics and target networks."""
    names = program.graph_signature.inputs_to_parameters
    used = {policy.get_parameter(names[node.name]) for node in program.graph.nodes if node.name in names and node.users}
    for parameter in set(policy.parameters()) - used:
        parameter.data = torch.zeros(1)
