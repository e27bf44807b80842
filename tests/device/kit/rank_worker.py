"""Imported by vLLM's workers only."""

from unittest.mock import patch

from vllm_accel.worker.v2.worker import AccelWorker


class LargeVocabularyWorker(AccelWorker):
    """Treats the tiny vocabulary as a large one: two ranks each score 3/4 of their rows."""

    def load_model(self, *args, **kwargs):
        from vllm_accel.drafters.lean import lm_head as head

        with patch.multiple(head, MIN_FREQUENT_VOCAB=0, FREQUENT_VOCAB_SHARE=3 / 8):
            super().load_model(*args, **kwargs)
