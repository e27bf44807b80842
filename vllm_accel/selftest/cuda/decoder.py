"""A decoder in plain fp32, which rounds to FP8 wherever the model says so."""

import torch
from torch import Tensor

from vllm_accel.backends.fused_pass import (
    FP8_GROUP,
    Attention,
    DecodeBatch,
    DeltaRule,
    Experts,
    Fp8,
    FusedModel,
    LayerCache,
    LayerState,
    Linear,
    Mlp,
    Norm,
    Rotary,
)
from vllm_accel.selftest.cuda import reference

FP8, LARGEST = torch.float8_e4m3fn, 448.0


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp(-LARGEST, LARGEST).to(FP8)


def rounded(x: Tensor, fp8: Fp8) -> Tensor:
    groups = []
    for group in x.float().split(FP8_GROUP if fp8.grouped else x.shape[1], 1):
        scale = fp8.input_scale
        if scale is None:
            scale = (group.abs().amax(1, keepdim=True) / LARGEST).clamp(min=1e-12)
        groups.append(to_fp8(group, scale).float() * scale)
    return torch.cat(groups, 1)


def linear(x: Tensor, layer: Linear) -> Tensor:
    weight = layer.weight.float()
    if fp8 := layer.fp8:
        rows, columns = torch.arange(weight.shape[0]), torch.arange(weight.shape[1])
        groups = columns // FP8_GROUP if fp8.grouped else columns * 0
        weight, x = weight * fp8.scales[rows // fp8.rows_per_scale][:, groups], rounded(x, fp8)
    return x.float() @ weight.T + (0 if layer.bias is None else layer.bias.float())


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight.float() + norm.offset
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight, norm.eps)


def swiglu(x: Tensor, layer: Linear) -> Tensor:
    gate, up = linear(x, layer).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def mlp(x: Tensor, block: Mlp) -> Tensor:
    return linear(swiglu(x, block.gate_up).to(x.dtype), block.down)


def route(x: Tensor, block: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, less a shared expert."""
    weights, experts = (x @ block.router.float().T).softmax(1).topk(block.top_k)
    return experts, weights / weights.sum(1, keepdim=True) if block.renormalize else weights


def apply_experts(x: Tensor, block: Experts, experts: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros(x.shape)
    for expert in experts.unique().tolist():
        tokens, choices = (experts == expert).nonzero().T
        runs = linear(x[tokens], _of_expert(block.gate_up, expert)).unflatten(1, (-1, 2, block.run))
        gate, up = (runs.flip(2) if block.up_first else runs).transpose(1, 2).flatten(2).unbind(1)
        gated = (torch.nn.functional.silu(gate) * up).to(x.dtype)
        result = linear(gated, _of_expert(block.down, expert))
        out[tokens] += result * weights[tokens, choices, None]
    if shared := block.shared:
        out += mlp(x, shared.mlp) * (x.float() @ shared.gate.float().T).sigmoid()
    return out


def _of_expert(layer: Linear, expert: int) -> Linear:
    fp8 = layer.fp8 and layer.fp8._replace(scales=layer.fp8.scales[expert])
    return Linear(layer.weight[expert], fp8=fp8)


def _rotate(heads: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    size = rotary.table.shape[1]
    turns = torch.complex(*rotary.table[positions].float().chunk(2, -1))
    if rotary.axes is not None:
        turns = turns[rotary.axes, :, torch.arange(size // 2)].T
    turned = torch.complex(*heads[..., :size].chunk(2, -1)) * turns[:, None]
    return torch.cat([turned.real, turned.imag, heads[..., size:]], -1)


def qkv(x: Tensor, block: Attention, cache: LayerCache, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Write `cache`, and return the queries and their gates."""
    _, kv_heads, block_size, _ = cache.kv_cache.shape
    heads = linear(x, block.qkv).unflatten(1, (-1, block.head_size))
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    gates = torch.ones(())
    if block.gated:
        query, gates = query[:, ::2], query[:, 1::2].sigmoid()
    if block.qk_norms:
        query, key = rms_norm(query, block.qk_norms[0]), rms_norm(key, block.qk_norms[1])
    query, key = _rotate(query, block.rotary, positions), _rotate(key, block.rotary, positions)
    if scales := block.cache_scales:
        key, value = to_fp8(key, scales[0]).float(), to_fp8(value, scales[1]).float()
    real = cache.slot_mapping >= 0
    slots, written = cache.slot_mapping[real], torch.cat([key, value], -1)[real]
    cache.kv_cache[slots // block_size, :, slots % block_size] = written.to(cache.kv_cache.dtype)
    return query, gates


def _attend(
    x: Tensor, block: Attention, cache: LayerCache, batch: DecodeBatch, sees: Tensor
) -> Tensor:
    query, gates = qkv(x, block, cache, batch.positions)
    key_scale, value_scale = block.cache_scales or (1.0, 1.0)
    lengths, scale = batch.seq_lens.tolist(), block.scale * float(key_scale)
    attended = reference.attention(
        query, cache.kv_cache, cache.block_table, lengths, sees, scale, block.window
    )
    return (attended * gates * value_scale).flatten(1)


def delta_step(qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: LayerState) -> Tensor:
    """Update `state` with one token of each row, and return the gated result."""
    functional, (_, heads, value_size, key_size) = torch.nn.functional, state.recurrent.shape
    x, gate = qkvz.float().split(len(rule.convolution), 1)
    window = torch.cat([state.convolution[state.blocks].float(), x[..., None]], 2)
    x = functional.silu((window * rule.convolution.float()).sum(2))
    value = x[:, -heads * value_size :].unflatten(1, (heads, value_size))
    pairs = x[:, : -heads * value_size].unflatten(1, (2, -1, key_size))
    pairs = pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    query, key = pairs.repeat_interleave(heads // pairs.shape[2], 2).unbind(1)
    b, a = ba.float().chunk(2, 1)
    decay = (-rule.log_decay.exp() * functional.softplus(a + rule.step_bias)).exp()
    memory = state.recurrent[state.blocks].float() * decay[..., None, None]
    error = value - torch.einsum("thvk,thk->thv", memory, key)
    memory += torch.einsum("th,thv,thk->thvk", b.sigmoid(), error, key)
    real = state.blocks > 0
    state.convolution[state.blocks[real]] = window[real, :, 1:].to(state.convolution.dtype)
    state.recurrent[state.blocks[real]] = memory[real].to(state.recurrent.dtype)
    y = torch.einsum("thvk,thk->thv", memory, query) * key_size**-0.5
    return rms_norm(y, rule.norm).flatten(1) * functional.silu(gate)


def without_ring(state: LayerState, taps: int) -> LayerState:
    """A copy of what each row has accepted, as one state in a block of its own."""
    assert state.ring is not None and state.accepted is not None
    ring, windows, memories = state.ring, [], []
    for block, accepted in zip(state.blocks.tolist(), state.accepted.tolist(), strict=True):
        windows.append(state.convolution[block, :, accepted - 1 : accepted + taps - 2])
        memory, decayed = state.recurrent[block].float(), torch.zeros(())
        for index in range(int(ring.counts[block])):
            row = (ring.oldest[block] + index) % ring.decays.shape[2]
            update, key = ring.updates[block, :, row].float(), ring.keys[block, :, row].float()
            key = key.repeat_interleave(len(update) // len(key), 0)
            memory = memory * (ring.decays[block, :, row] - decayed).exp()[:, None, None]
            memory, decayed = memory + update[..., None] * key[:, None], ring.decays[block, :, row]
        memories.append(memory)
    blocks = (1 + torch.arange(len(windows))) * (state.blocks > 0)
    return LayerState(
        torch.stack(windows[:1] + windows), torch.stack(memories[:1] + memories), blocks
    )


def _recur(qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: LayerState, query_len: int) -> Tensor:
    if state.ring:
        state = without_ring(state, rule.convolution.shape[1])
    steps = (
        delta_step(qkvz[token::query_len], ba[token::query_len], rule, state)
        for token in range(query_len)
    )
    return torch.stack(list(steps), 1).flatten(0, 1)


def forward(model: FusedModel, batch: DecodeBatch, sees: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The last hidden states, and the residual stream after each number of layers."""
    stream, caches, states = [batch.embeddings.float()], iter(batch.caches), iter(batch.states)
    for layer in model.layers:
        mixer, ffn, x = layer.mixer, layer.ffn, rms_norm(stream[-1], layer.mixer_norm)
        if isinstance(mixer, Attention):
            x = _attend(x, mixer, next(caches), batch, sees)
        elif mixer.rule and batch.states:
            qkvz, ba = linear(x, mixer.qkvz), linear(x, mixer.ba)
            x = _recur(qkvz, ba, mixer.rule, next(states), batch.query_len)
        else:
            x = mixer.recur(linear(x, mixer.qkvz), linear(x, mixer.ba))
        residual = stream[-1] + linear(x, mixer.output)
        x = rms_norm(residual, layer.ffn_norm)
        x = mlp(x, ffn) if isinstance(ffn, Mlp) else apply_experts(x, ffn, *route(x, ffn))
        stream.append(residual + x)
    return rms_norm(stream[-1], model.final_norm), stream
