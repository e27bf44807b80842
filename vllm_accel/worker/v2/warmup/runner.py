"""Runs made-up steps on a worker. No scheduler sees them, so none reaches the prefix cache."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.warmup import _warmup_block_counter
from vllm.v1.worker.gpu_worker import Worker


@dataclass(frozen=True)
class WarmupBatch:
    """One step: some requests that decode, beside at most one prompt."""

    drafts: tuple[int, ...]  # how many each decoding request verifies
    prompt: int = 0  # its tokens in this step
    cached: int = 0  # its tokens before those, as after a prefix-cache hit
    sampling: SamplingParams | None = None  # None for greedy


# Each decoding request starts from a prompt of this length.
PROMPT_LEN = 2


class WarmupRunner:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._count_blocks = _warmup_block_counter(self._runner)

    def fits(self, batch: WarmupBatch) -> bool:
        """Whether this engine's limits allow such a step. All its ranks give the same answer."""
        runner = self._runner
        queries = [drafts + 1 for drafts in batch.drafts]
        if batch.prompt:
            queries.append(batch.prompt)
        longest = max(PROMPT_LEN + runner.decode_query_len, batch.cached + batch.prompt)
        return (
            len(queries) <= runner.max_num_reqs
            and max(sum(queries), PROMPT_LEN * len(batch.drafts)) <= runner.max_num_tokens
            and longest < runner.max_model_len
        )

    def run(self, batch: WarmupBatch) -> None:
        self._block_numbers = count()
        sampling = batch.sampling or SamplingParams(temperature=0, seed=0)
        names = [f"_accel_warmup_{row}" for row in range(len(batch.drafts))]
        depth = max(batch.drafts, default=self._runner.num_speculative_steps)
        if names:
            prefill = SchedulerOutput.make_empty()
            for name in names:
                self._add_prompt(prefill, name, [0] * PROMPT_LEN, sampling)
            self._execute(prefill, depth)

        step = SchedulerOutput.make_empty()
        running = step.scheduled_cached_reqs
        for name, drafts in zip(names, batch.drafts, strict=True):
            running.req_ids.append(name)
            running.num_computed_tokens.append(PROMPT_LEN)
            running.num_output_tokens.append(1)
            running.new_block_ids.append(None)
            step.num_scheduled_tokens[name] = drafts + 1
            if drafts:
                step.scheduled_spec_decode_tokens[name] = [0] * drafts
        if batch.prompt:
            token_ids = [0] * (batch.cached + batch.prompt)
            self._add_prompt(step, "_accel_warmup_prompt", token_ids, sampling, batch.cached)
            step.mamba_prefill_checkpoints = self._checkpoints(
                step.scheduled_new_reqs[0], batch.prompt
            )
        self._execute(step, depth)
        self._finish(step)

    def max_prompts(self, length: int) -> int:
        """How many prompts of this length fit in one step, each with blocks of its own."""
        runner = self._runner
        groups, tokens = runner.kv_cache_config.kv_cache_groups, length + runner.decode_query_len
        blocks = max(1, sum(self._count_blocks(tokens, group) for group in groups))
        # The graphs have taken some of the memory that was free for blocks.
        in_cache = num_committable_kv_blocks(runner) // 2 // blocks
        return int(max(1, min(runner.max_num_reqs, runner.max_num_tokens // length, in_cache)))

    def prompt_logprobs(self, prompts: list[list[int]], count_each: int) -> list[LogprobsTensors]:
        """Read `prompts` in one step. Returns the best tokens at each position but the first."""
        self._block_numbers = count()
        sampling = SamplingParams(temperature=0, seed=0, prompt_logprobs=count_each)
        step = SchedulerOutput.make_empty()
        for row, prompt in enumerate(prompts):
            self._add_prompt(step, f"_accel_warmup_{row}", prompt, sampling)
        output = self._execute(step, self._runner.num_speculative_steps)
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        self._finish(step)
        return [output.prompt_logprobs_dict[request.req_id] for request in step.scheduled_new_reqs]

    def _finish(self, step: SchedulerOutput) -> None:
        end = SchedulerOutput.make_empty()
        end.finished_req_ids = set(step.num_scheduled_tokens)
        self._worker.execute_model(end)

    def _add_prompt(
        self,
        step: SchedulerOutput,
        name: str,
        token_ids: list[int],
        sampling: SamplingParams,
        cached: int = 0,
    ) -> None:
        tokens = len(token_ids) - cached
        block_ids = self._blocks(len(token_ids) + self._runner.decode_query_len)
        step.num_scheduled_tokens[name] = tokens
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=name,
                prompt_token_ids=token_ids,
                prefill_token_ids=token_ids,
                num_computed_tokens=cached,
                block_ids=block_ids,
                sampling_params=sampling,
                pooling_params=None,
                lora_request=None,
                mm_features=[],
            )
        )

    def _checkpoints(
        self, request: NewRequestData, tokens: int
    ) -> dict[int, dict[str, tuple[int, int]]]:
        """Have recurrent layers save their state at the next block's edge, as a scheduler would."""
        checkpoints, cached = {}, request.num_computed_tokens
        for index, group in enumerate(self._runner.kv_cache_config.kv_cache_groups):
            params = group.manager_config.params
            if isinstance(params, MambaManager.Params) and params.prefill_checkpoint_alignment:
                offset = group.block_size - cached % group.block_size
                if offset < tokens and offset % params.prefill_checkpoint_alignment == 0:
                    block = request.block_ids[index][cached // group.block_size]
                    checkpoints[index] = {request.req_id: (offset, block)}
        return checkpoints

    def _blocks(self, tokens: int) -> tuple[list[int], ...]:
        # Nobody reads the replies, so requests may share the blocks of a small cache.
        usable = max(1, num_committable_kv_blocks(self._runner) - 1)
        blocks = tuple(
            [1 + next(self._block_numbers) % usable for _ in range(self._count_blocks(tokens, g))]
            for g in self._runner.kv_cache_config.kv_cache_groups
        )
        ensure_kv_cache_blocks(self._runner, 1 + max(sum(blocks, []), default=0))
        return blocks

    def _execute(self, step: SchedulerOutput, depth: int) -> Any:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_spec_tokens_to_schedule = depth
        self._worker.execute_model(step)
        output = self._worker.sample_tokens(None)
        # The runner reuses its staging buffers, trusting the engine to wait for each step.
        torch.accelerator.synchronize()
        return output
