"""ModelSlim checkpoints, against Transformers in fp32 with the weights that their codes hold."""

import pytest

from tests.device.kit.engine import Engine, Setup, hybrid_experts_setup
from tests.device.kit.families import SMALL, FamilyModels
from tests.device.kit.latent import LatentModels
from tests.device.kit.models import Models
from tests.device.kit.modelslim import DYNAMIC, INT4, MIXED, STATIC, Plan, quantised
from tests.device.kit.rank_host import RanksHost
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
ATTENTION, MLP = r"self_attn\.\w_proj", r"(gate|up|down)_proj"


class AllKeysChosen(LatentModels):
    """Int8 activations would change the indexer's choice from the reference's."""

    changes = {"index_topk": 64}


CASES = {
    # As Qwen3-32B and Qwen3-235B are published.
    "qwen3_rotated_with_eagle3_on_two_ranks": (
        Setup(
            Recipe("qwen3", "eagle3", kv_heads=2, draft_heads=4),
            k=2,
            arguments=SMALL | {"tensor_parallel_size": 2},
        ),
        Models,
        Plan({"down_proj": DYNAMIC, "_proj": STATIC}, shifted=True, rotated=True),
    ),
    "qwen2_in_float16_from_the_older_writer": (
        Setup(Recipe("qwen2"), arguments=SMALL | {"dtype": "float16", "quantization": "ascend"}),
        Models,
        Plan(
            {ATTENTION: STATIC, "down_proj": DYNAMIC, MLP: MIXED},
            shifted=True,
            float16=True,
            file_suffix="_w8a8",
        ),
    ),
    "glm_with_four_bit_experts_and_mtp": (
        Setup(Recipe("glm4_moe", "mtp"), k=2, arguments=SMALL),
        FamilyModels,
        Plan({r"\.experts\.": INT4, MLP: DYNAMIC, r"self_attn\.[qkv]_proj": STATIC}),
    ),
    "deepseek_with_mtp": (
        Setup(Recipe("deepseek_v3", "mtp"), k=2, arguments=SMALL),
        LatentModels,
        Plan({MLP: DYNAMIC, r"\.(q_a|q_b|kv_a|o)_proj": STATIC}, shifted=True),
    ),
    "glm_5_with_four_bit_experts_and_a_rotation_for_mtp": (
        Setup(Recipe("glm_moe_dsa", "mtp"), k=2, arguments=SMALL),
        AllKeysChosen,
        Plan(
            {r"\.experts\.": INT4, MLP: DYNAMIC, r"\.(q_a|q_b|kv_a|o)_proj|wq_b": STATIC},
            rotated_for_mtp=True,
        ),
    ),
    "minimax": (
        Setup(Recipe("minimax_m2"), arguments=SMALL),
        FamilyModels,
        Plan({r"\.experts\.": DYNAMIC, ATTENTION: DYNAMIC}),
    ),
    "qwen3_5_moe_behind_its_tower_with_mtp": (
        hybrid_experts_setup(),
        Models,
        Plan({f"{ATTENTION}|{MLP}|in_proj_(qkv|z)|out_proj": DYNAMIC}),
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.devices(2)] * ("two_ranks" in c)) for c in CASES]
)
def test_checkpoint(request, device, log, tmp_path, case):
    setup, models_class, plan = CASES[case]
    engine = Engine(setup, device, tmp_path, log.with_stem(f"{log.stem}_{case}"))
    engine.models_class = quantised(models_class, plan)
    if "two_ranks" in case:
        engine.host_class = RanksHost
    request.addfinalizer(engine.stop)
    engine.start()
    run = engine.check([Ask(prompt(21), 12), Ask(prompt(5), 8, start=3)])
    assert not setup.k or run.acceptance > 0
