"""One forward pass over nodes of a token trie, and the key-value cache of those nodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache


class PassInputs(NamedTuple):
    """Each row has queries, which are new nodes, and keys, which are the nodes that its queries may attend to."""

    tokens: torch.Tensor  # [rows, queries]
    positions: torch.Tensor  # [rows, queries]
    nodes: torch.Tensor  # [rows, queries]
    key_positions: torch.Tensor  # [rows, keys]
    key_nodes: torch.Tensor  # [rows, keys]
    visible: torch.Tensor  # [rows, queries, keys]
    output_queries: torch.Tensor  # the queries of each row whose logits are computed

    def to(self, device: torch.device) -> "PassInputs":
        """`output_queries` stays on the CPU, from where it can index the last device of a sharded model."""
        return PassInputs._make([*(tensor.to(device) for tensor in self[:-1]), self.output_queries])


class NodeCache(DynamicCache):  # type: ignore[misc]
    """Keys and values by node, in buffers that are written in place. A pass reads only the nodes that it attends to."""

    inputs: PassInputs  # of the running pass

    def __init__(self) -> None:
        super().__init__()
        self.capacity = 0
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}  # (layer, 0 or 1) -> [capacity, heads, width]

    @property
    def node_bytes(self) -> int:
        return sum(buffer[0].nbytes for buffer in self._buffers.values())

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._exchange_states((layer_idx, 0), key_states), self._exchange_states((layer_idx, 1), value_states)

    def compact(self, kept_nodes: torch.Tensor, capacity: int) -> None:
        """Renumber `kept_nodes` from 0."""
        for name, buffer in self._buffers.items():
            states = buffer[kept_nodes.to(buffer.device)]
            if capacity != self.capacity:
                buffer = self._buffers[name] = buffer.new_zeros(capacity, *buffer.shape[1:])
            buffer[: len(states)] = states
        self.capacity = capacity

    def _exchange_states(self, name: tuple[int, int], states: torch.Tensor) -> torch.Tensor:
        """Store the queries' [rows, heads, queries, width], and return the keys' [rows, heads, keys, width]."""
        states = states.transpose(1, 2)
        if name not in self._buffers:
            self._buffers[name] = states.new_zeros(self.capacity, *states.shape[2:])
        buffer, key_nodes = self._buffers[name], self.inputs.key_nodes.to(states.device)
        buffer[self.inputs.nodes.to(states.device)] = states
        return buffer.index_select(0, key_nodes.flatten()).view(*key_nodes.shape, *buffer.shape[1:]).transpose(1, 2)


def run_pass(
    model: Any, windows: Mapping[str, int | None], cache: NodeCache | None, inputs: PassInputs
) -> torch.Tensor:
    """Return [rows, output queries, vocabulary]. `windows` has the sliding window of each type of layer."""
    embedding = model.get_input_embeddings().weight
    inputs, masks = inputs.to(embedding.device), {}
    for layer_type, window in windows.items():
        visible = inputs.visible
        if window:
            visible = visible & (inputs.positions[:, :, None] - window < inputs.key_positions[:, None])
        mask = torch.full_like(visible, torch.finfo(embedding.dtype).min, dtype=embedding.dtype)
        masks[layer_type] = mask.masked_fill_(visible, 0)[:, None]
    if cache is not None:
        cache.inputs = inputs
    output = model(
        input_ids=inputs.tokens,
        position_ids=inputs.positions,
        attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
        cache=cache,
        use_cache=cache is not None,
        logits_to_keep=inputs.output_queries,
    )
    return output.logits  # type: ignore[no-any-return]
