"""Qwen3.5 with its vision tower running, at a fixed k and without prefix caching."""

import pytest
import torch
import transformers

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, Image, prompt
from tests.device.kit.targets import SPECIAL_TOKENS, VOCAB_SIZE, make_tokenizer

pytestmark = pytest.mark.extended
SETUP = hybrid_setup(
    k=3,
    multimodal=True,
    limit_mm_per_prompt={"image": 1, "video": 0},
    enable_prefix_caching=False,
)


class TestHybridMultimodal(scenarios.Speculation):
    def test_prompts_shaped_like_decode_steps(self, engine):
        scenarios.Hybrid().test_prompts_and_last_chunks_shaped_like_decode_steps(engine)


@torch.no_grad()
def test_an_image_is_seen_as_transformers_sees_it(engine, monkeypatch):
    """The references take what Transformers' tower makes of it as tokens beyond the vocabulary."""
    folder, side = engine.arguments["model"], 3
    seeded = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (32 * side, 32 * side, 3), generator=seeded, dtype=torch.uint8)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(
        pixels.numpy(), return_tensors="pt"
    )
    whole = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    )
    (seen,) = whole.get_image_features(**inputs).pooler_output

    start, end, placeholder, *_ = make_tokenizer().convert_tokens_to_ids(list(SPECIAL_TOKENS))
    before, cells = [*prompt(3), start], range(VOCAB_SIZE, VOCAB_SIZE + side**2)
    image = Image(len(before), side, seen.tolist(), placeholder, pixels.tolist())
    embed = engine.models.target.model.embed_tokens
    monkeypatch.setattr(embed.weight, "data", torch.cat([embed.weight, seen]))
    engine.check([Ask([*before, *cells, end], 24, image=image), Ask(prompt(5), 12)])
