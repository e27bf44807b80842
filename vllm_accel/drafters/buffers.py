"""The tensors through which an EAGLE or MTP drafter's steps are fed."""

from typing import Protocol

import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBuffers


class StepBuffers(Protocol):
    """The names are those of vLLM's speculators."""

    input_buffers: InputBuffers
    block_tables: BlockTables
    hidden_states: torch.Tensor  # [max_num_tokens, hidden_size] the next step's input
    draft_tokens: torch.Tensor  # [max_num_reqs, k]
    idx_mapping: torch.Tensor  # [max_num_reqs], -1 past the batch
    max_model_len_gpu: torch.Tensor
