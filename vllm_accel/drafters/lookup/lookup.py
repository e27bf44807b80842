"""Revises the drafter's finished drafts, or drafts alone, in launches that a graph can capture."""

import numpy as np
import torch
from vllm.utils.mem_utils import format_gib
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.lookup.branches import Branches, find_branches
from vllm_accel.drafters.lookup.choice import FROM_HEAD, Chooser
from vllm_accel.drafters.lookup.copying import Copier
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.proposals import set_one_hot
from vllm_accel.drafters.lookup.search import POSITIONS, new_keys, search
from vllm_accel.drafters.lookup.store import ReplyStore
from vllm_accel.drafters.successors.table import SuccessorTable
from vllm_accel.errors import AccelError
from vllm_accel.observability.startup import note_downgrade

# vLLM gives every request room for max_model_len tokens, which can come to gigabytes.
MAX_SHARE_OF_DEVICE = 0.01
TURN_OFF = 'Add "lookup": false to --speculative-config.'


class Lookup:
    def __init__(
        self,
        history: History,
        k: int,
        store: ReplyStore | None = None,
        successors: SuccessorTable | None = None,
    ) -> None:
        """With a `store`, it also draws on the replies of finished requests.

        Only `draft` uses `successors`, where it finds no match.
        """
        self._history = history
        max_num_reqs, device = len(history.lengths), history.lengths.device
        self._keys = new_keys(max_num_reqs, k, device)
        self._chooser = Chooser(max_num_reqs, k, device)
        self.copier = Copier(self._chooser, k)
        self.store, self.successors = store, successors
        self._copy: tuple[np.ndarray, torch.Event] | None = None

    def revise(
        self,
        step: Drafted,
        temperature: torch.Tensor,
        logits: DraftLogitsCache | None,
        branches: Branches | None = None,
    ) -> None:
        """Call it after every step, at depth 0 too: that may verify the last drafts."""
        splits = search(step, self._history, self._keys)
        if branches is not None:
            find_branches(step, self._history, self._keys, splits, branches)
        self._chooser(step, self._history, self._keys, splits)
        if self.store is not None and step.depth:
            self.store.recall(step, self._keys, splits, self._chooser, branches=branches)
        if logits is not None and step.depth:
            set_one_hot(step, self._chooser.copied, temperature, logits)

    def draft(self, step: Drafted, branches: Branches | None = None) -> None:
        """With no drafter, fill all of `step.drafts`. Call it after every step, at depth 0 too."""
        splits = search(step._replace(depth=1), self._history, self._keys)
        self.copier(step, self._history, self._keys, splits)
        if self.successors is not None:
            self.successors.follow(step, self._keys, splits, self.copier.guesses)
        if self.store is not None:
            self.store.recall(step, self._keys, splits, self._chooser, self.copier.guesses)
        if branches is not None:
            splits = search(step, self._history, self._keys, rivals=True)
            find_branches(step, self._history, self._keys, splits, branches)

    def num_from_drafter(self) -> torch.Tensor:
        """[max_num_reqs] How many of each request's pending drafts count as the drafter's."""
        return self._chooser.records[:, FROM_HEAD.value]

    def add_request(self, req_idx: int) -> None:
        self._chooser.records[req_idx].zero_()
        if self.successors is not None:
            self.successors.own.add_request(req_idx)

    def clear_counts(self) -> None:
        self._chooser.counts.zero_()

    def counts(self) -> dict[str, dict[str, int]]:
        """Drafts that were verified, and those accepted, by source. It waits for the device."""
        return _by_source(self._chooser.counts.cpu().numpy())

    def earlier_counts(self) -> dict[str, dict[str, int]]:
        """`counts` as an earlier call copied them, or nothing if that copy has not landed."""
        earlier = {}
        if self._copy is not None:
            counts, copied = self._copy
            if not copied.query():
                return {}
            earlier = _by_source(counts)
        counts, copied = async_copy_to_np(self._chooser.counts), torch.Event()
        copied.record(torch.accelerator.current_stream())
        self._copy = counts, copied
        return earlier


def _by_source(counts: np.ndarray) -> dict[str, dict[str, int]]:
    totals = counts.sum(0).tolist()
    return {
        source: {"drafts": drafts, "accepted": accepted}
        for source, (drafts, accepted) in zip(("head", "lookup"), totals, strict=True)
    }


def build_lookup(states: RequestState, vocab_size: int, options: SpeculationOptions) -> Lookup:
    """Call it before any request is added, and before the KV cache is sized."""
    if states.max_model_len > int(POSITIONS):
        raise AccelError(f"lookup needs a --max-model-len of {int(POSITIONS)} or less. {TURN_OFF}")
    _move_history_to_device(states)
    vocab_size = min(states.vocab_size, vocab_size)
    history = History(states.all_token_ids.gpu, states.total_len.gpu, vocab_size)
    store = ReplyStore(history) if options.lookup_scope == "server" else None
    successors = SuccessorTable(history) if options.successors else None
    return Lookup(history, states.num_speculative_steps, store, successors)


def _move_history_to_device(states: RequestState) -> None:
    """On CUDA vLLM keeps it in pinned host memory, where every search would cross the bus."""
    tokens = states.all_token_ids.gpu
    if not buffer_utils.is_uva_available():
        return
    if tokens.nbytes > MAX_SHARE_OF_DEVICE * torch.accelerator.get_memory_info()[1]:
        note_downgrade(
            "lookup reads the requests' tokens from host memory, since they would take "
            f"{format_gib(tokens.nbytes)} GiB of the device's",
            "Lower --max-num-seqs or --max-model-len.",
        )
        return
    states.all_token_ids = buffer_utils.StagedWriteTensor(tokens.shape, tokens.dtype, states.device)
