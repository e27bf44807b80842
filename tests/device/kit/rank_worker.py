"""Imported by vLLM's workers only."""

from tests.device.kit import lookup
from vllm_accel.worker.v2.worker import AccelWorker


class HeadsKeptWorker(AccelWorker):
    """Its graphs keep the drafter's drafts, for `lookup.heads_noted`."""

    def load_model(self, *args, **kwargs):
        with lookup.heads_kept(self):
            super().load_model(*args, **kwargs)
