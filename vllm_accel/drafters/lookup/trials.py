"""Sends the scheduler what lookup's drafts would have gained, with every few steps' output."""

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_accel.drafters.lookup.copying import Copier
from vllm_accel.scheduling.messages import TRIAL_STEPS, Measurements, WithMeasurements


class TrialReporter:
    def __init__(self, copier: Copier) -> None:
        self._copier, self._steps = copier, 0

    def start(self) -> None:
        """Forget the warm-up."""
        self._copier.take_trials()
        self._steps = 0

    def add_to(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        """Call it after each step's drafts."""
        self._steps += 1
        if self._steps % TRIAL_STEPS:
            return output
        trials, copied = async_copy_to_np(self._copier.take_trials()), torch.Event(blocking=True)
        copied.record(torch.accelerator.current_stream())

        def add(measured: Measurements) -> None:
            copied.synchronize()
            measured.tried, measured.accepted = trials.tolist()

        return WithMeasurements(output, add)
