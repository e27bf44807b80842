"""The block tables that our attention reads, whichever backend a layer has.

FlashInfer's metadata may hold none. These are the buffers from which vLLM builds any metadata.
"""

import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import AttentionGroup, groups_with_metadata_builders

# [max_num_reqs, blocks of a request] for each layer's name, in the blocks of its `kv_cache`.
LayerTables = dict[str, torch.Tensor]


def tables_by_layer(groups: list[list[AttentionGroup]], tables: BlockTables) -> LayerTables:
    """A backend that takes smaller blocks than the scheduler's has a table of its own."""
    by_layer: LayerTables = {}
    for row, table in zip(groups, tables.input_block_tables, strict=True):
        for group in groups_with_metadata_builders(row):
            own = table if group.kernel_block_table is None else group.kernel_block_table[0]
            by_layer |= dict.fromkeys(group.layer_names, own)
    return by_layer


def split_blocks(groups: list[list[AttentionGroup]], tables: tuple[torch.Tensor, ...]) -> None:
    """Bring those tables up to date for a batch, as building its metadata would."""
    for row, table in zip(groups, tables, strict=True):
        for group in groups_with_metadata_builders(row):
            group.map_to_kernel_block_table(table)
