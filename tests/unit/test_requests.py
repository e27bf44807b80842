"""A request at each of the worker's limits passes, and one beyond it is refused by name."""

import asyncio
import inspect
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch
from vllm import SamplingParams
from vllm.config import MultiModalConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.dp_manager import DPLoRAManager
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem
from vllm.v1.worker.gpu import sample

from vllm_accel.compat.front_end import refuse_lost_adapters
from vllm_accel.config.requests import check_request

VOCAB_SIZE, END, OTHER_END, PROMPT = 2048, 2000, 2001, [1, 2, 3]
MODEL = SimpleNamespace(get_vocab_size=lambda: VOCAB_SIZE)


def request(prompt=PROMPT, banned=None, other_ends=(), **settings):
    params = SamplingParams(**settings)
    params.update_from_generation_config({"eos_token_id": [END, *other_ends]}, END)
    params._bad_words_token_ids = banned
    return SimpleNamespace(
        prompt_token_ids=prompt, prompt_embeds=None, mm_features=None, sampling_params=params
    )


# The parameter, its limit, and a request that counts as `n`.
LIMITS = [
    ("allowed_token_ids", 1024, lambda n: request(allowed_token_ids=[7] * n)),
    ("logit_bias", 1024, lambda n: request(logit_bias=dict.fromkeys(range(n), 1.0))),
    ("stop_token_ids", 128, lambda n: request(stop_token_ids=[*range(n - 1)], min_tokens=1)),
    (
        "stop_token_ids",
        128,
        lambda n: request(stop_token_ids=[*range(n - 1)], other_ends=[OTHER_END]),
    ),
    ("bad_words", VOCAB_SIZE - 1, lambda n: request(banned=[[5], [n, 6]])),
    ("prompt", VOCAB_SIZE - 1, lambda n: request(prompt=[5, n])),
    ("logprobs", VOCAB_SIZE, lambda n: request(logprobs=n)),
    ("prompt_logprobs", VOCAB_SIZE, lambda n: request(prompt_logprobs=n)),
    ("max_tokens", 2**31 - 1 - len(PROMPT), lambda n: request(max_tokens=n)),
    ("seed", 2**63 - 1, lambda n: request(seed=n)),
    ("seed", 2**63 - 3, lambda n: request(seed=n, n=3)),
]


@pytest.mark.parametrize(("parameter", "limit", "counting"), LIMITS)
def test_a_limit_is_exact_and_named(parameter, limit, counting):
    check_request(counting(limit), MODEL)
    with pytest.raises(VLLMValidationError, match=rf"^{parameter}\b.* {limit}\.") as refusal:
        check_request(counting(limit + 1), MODEL)
    assert refusal.value.parameter == parameter


@pytest.mark.parametrize("modality", ["image", "video"])
@pytest.mark.parametrize(("limit", "width", "other_width"), [(1, 24, 8), (0, 8, 24)])
def test_embeddings_hold_deepstack_features_if_there_is_a_tower(
    modality, limit, width, other_width
):
    tower = SimpleNamespace(
        spatial_merge_size=2, out_hidden_size=8, deepstack_visual_indexes=[0, 1]
    )
    model = SimpleNamespace(
        get_vocab_size=MODEL.get_vocab_size,
        hf_config=SimpleNamespace(model_type="qwen3_vl", vision_config=tower),
        get_multimodal_config=lambda: MultiModalConfig(
            limit_per_prompt={"image": limit, "video": 0}
        ),
    )

    def check(*shape):
        fields = {"embeds": torch.zeros(shape), "grid_thw": torch.tensor([2, 4, 6])}
        data = MultiModalKwargsItem(
            {f"{modality}_{name}": MultiModalFieldElem(each, None) for name, each in fields.items()}
        )
        asked = request()
        asked.mm_features = [SimpleNamespace(modality=modality, data=data)]
        check_request(asked, model)

    check(12, width)
    for shape in ((11, width), (12, other_width)):
        with pytest.raises(VLLMValidationError, match=rf"must be \[12, {width}\]"):
            check(*shape)


def test_the_worker_has_no_other_limit():
    """vLLM's front end checks the last three itself."""
    files = Path(inspect.getfile(sample)).parent.rglob("*.py")
    found = {name for file in files for name in re.findall(r'"Too many (.+?):', file.read_text())}
    assert found == {
        "allowed token IDs",
        "logit bias tokens",
        "stop tokens",
        "bad words",
        "total bad word tokens",
        "logprob_token_ids",
    }


@pytest.mark.parametrize(
    ("on_disk", "cached_by_engine", "refused"),
    [(True, [set()], False), (False, [{1}, {1, 2}], False), (False, [{1}, {2}], True)],
)
def test_an_adapter_must_be_cached_or_on_disk(tmp_path, on_disk, cached_by_engine, refused):
    if on_disk:
        (tmp_path / "adapter_config.json").touch()
    client = AsyncMock()
    client.call_utility_all_async.return_value = cached_by_engine
    client.add_lora_async.side_effect = Exception("no adapter found")
    refuse_lost_adapters()
    admit = DPLoRAManager(client).ensure_loaded(LoRARequest("tuned", 1, str(tmp_path)))
    with pytest.raises(VLLMValidationError, match="'tuned'") if refused else nullcontext():
        asyncio.run(admit)
    assert client.call_utility_all_async.called != on_disk
