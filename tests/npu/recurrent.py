"""One Gated DeltaNet layer with its cache and vLLM's metadata, and the same sums on the CPU."""

import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.configs import eagle, make_config, qwen3_5

MAX_REQS = 4
PAD = -1  # as a request: a row that owns only the null block


class Row(NamedTuple):
    request: int
    tokens: int
    decodes: bool = False
    accepted: int = 1  # of the request's last step, if that was a decode


@contextmanager
def recurrent_layer(folder, k, heads=(1, 2), head_size=32, dtype="bfloat16", state="float32"):
    shape = qwen3_5(
        linear_num_key_heads=heads[0],
        linear_num_value_heads=heads[1],
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
        mamba_ssm_dtype=state,
        mtp_num_hidden_layers=1,
        dtype=dtype,
    )
    drafter = eagle(method="mtp" if k else "none", model=None, num_speculative_tokens=k or None)
    config = make_config(folder, **shape, **drafter, enable_prefix_caching=False, max_num_seqs=8)
    current_platform.register_triton_kernel_overrides()
    with set_current_vllm_config(config), patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        init_worker_distributed_environment(config, 0, f"file://{folder}/store", 0, "gloo")
        try:
            with torch.inference_mode():
                yield RecurrentLayer(config)
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


class RecurrentLayer:
    def __init__(self, config):
        self.config, self.dtype = config, config.model_config.dtype
        with torch.device("npu"), set_default_torch_dtype(self.dtype):
            layer = QwenGatedDeltaNetAttention(config.model_config.hf_text_config, config, "l.0")
        self.layer, self.heads = layer, layer.num_v_heads
        torch.manual_seed(0)
        layer.conv1d.weight.copy_(torch.randn(layer.conv1d.weight.shape) / 2)
        # From a memory of some fifty tokens, to a decay far beyond the vendor operator's 1/e.
        layer.A_log.copy_(torch.linspace(-4, 2, self.heads))
        layer.dt_bias.copy_(torch.randn(self.heads))

        spec = layer.get_kv_cache_config(config).spec
        self.builder = GDNAttentionMetadataBuilder(spec, ["l.0"], config, torch.device("npu"))
        blocks = 1 + torch.randperm(MAX_REQS * (layer.num_spec + 1)).view(MAX_REQS, -1)
        self.table = torch.cat([blocks, 0 * blocks[:1]]).int()
        # Padded pages, as beside attention's.
        size = (1 + blocks.numel(), 1, 1, spec.page_size_bytes + 64)
        self.pages = torch.empty(size, dtype=torch.int8, device="npu")
        layer.bind_kv_cache(self.pages)
        self.clear()

    def clear(self):
        self.pages.fill_(-1)  # NaN in every format
        self._kept, self._unverified = {}, {}

    def forget(self, request):
        del self._kept[request], self._unverified[request]

    def run(self, rows):
        """The layer's output for random inputs, and for each row all its request's inputs."""
        histories = []
        for row in rows:
            new = torch.randn(row.tokens, self.layer.conv_dim + 2 * self.heads).to(self.dtype)
            kept = self._kept.get(row.request, new[:0])
            kept = torch.cat([kept, self._unverified.get(row.request, new[:0])[: row.accepted]])
            histories.append(torch.cat([kept, new]))
            if row.request != PAD:
                self._kept[row.request] = kept if row.decodes else histories[-1]
                self._unverified[row.request] = new if row.decodes else new[:0]
        inputs = torch.cat([x[-row.tokens :] for x, row in zip(histories, rows, strict=True)]).npu()
        qkv, b, a = inputs.split([self.layer.conv_dim, self.heads, self.heads], 1)
        output = inputs.new_empty(len(inputs), self.heads, self.layer.head_v_dim)
        with set_forward_context({"l.0": self._metadata(rows, histories)}, self.config):
            self.layer._forward_core(qkv, b, a, output)
        return output, histories

    def check(self, *rows):
        output, histories = self.run(rows)
        outputs = output.cpu().split([row.tokens for row in rows])
        for row, actual, inputs in zip(rows, outputs, histories, strict=True):
            if row.request != PAD:
                expected = self._expected(inputs)[-row.tokens :]
                torch.testing.assert_close(actual.double(), expected, atol=2e-3, rtol=0.03)

    def _metadata(self, rows, histories):
        def ints(values):
            return torch.tensor(list(values), dtype=torch.int32)

        starts = ints([0, *np.cumsum([row.tokens for row in rows])])
        lengths = ints(map(len, histories))
        common = CommonAttentionMetadata(
            query_start_loc=starts.npu(),
            query_start_loc_cpu=starts,
            seq_lens=lengths.npu(),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(rows),
            num_actual_tokens=int(starts[-1]),
            max_query_len=max(row.tokens for row in rows),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[[row.request for row in rows]].npu(),
            slot_mapping=None,
            is_prefilling=torch.tensor([not row.decodes for row in rows]),
        )
        drafts = ints(row.tokens - 1 if row.decodes else -1 for row in rows)
        return self.builder.build(0, common, ints(row.accepted for row in rows).npu(), drafts)

    def _expected(self, inputs):
        """Token by token, from the definition (Yang et al., 2024)."""
        layer, size = self.layer, self.layer.head_k_dim
        taps, log_rate, bias = (
            x.cpu().double() for x in (layer.conv1d.weight, layer.A_log, layer.dt_bias)
        )
        qkv, b, a = inputs.double().split([layer.conv_dim, self.heads, self.heads], 1)
        qkv = functional.conv1d(qkv.T, taps, padding=3, groups=len(taps))[:, : len(qkv)].T
        key_heads = [layer.num_k_heads] * 2
        q, k, v = functional.silu(qkv).unflatten(1, (-1, size)).split([*key_heads, self.heads], 1)
        q, k = (
            functional.normalize(x, dim=-1).repeat_interleave(self.heads // key_heads[0], 1)
            for x in (q, k)
        )
        decay = (-log_rate.exp() * functional.softplus(a + bias)).exp()
        state, outputs = torch.zeros(self.heads, size, size, dtype=torch.float64), []
        for t in range(len(inputs)):
            state = state * decay[t, :, None, None]
            error = v[t, :, :, None] - state @ k[t, :, :, None]
            state = state + b[t, :, None, None].sigmoid() * error * k[t, :, None, :]
            outputs.append((state @ q[t, :, :, None])[..., 0] / size**0.5)
        return torch.stack(outputs)
