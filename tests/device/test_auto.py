"""`method: auto`, which picks a depth for each step."""

from tests.device.kit import scenarios, settings
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

SETUP = Setup(
    Recipe("llama", "eagle"),
    k=3,
    arguments={
        **settings.ARGUMENTS,
        "max_num_seqs": 3,
        "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 3]},
    },
    auto=True,
)


class TestAuto(scenarios.Decoding, scenarios.AutoDepth, settings.Settings):
    pass
