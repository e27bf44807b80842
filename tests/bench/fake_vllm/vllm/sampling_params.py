from types import SimpleNamespace

SamplingParams = SimpleNamespace
RequestOutputKind = SimpleNamespace(DELTA=1)
