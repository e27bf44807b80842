import json

import pytest

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 192,
    # The fewest that give EAGLE-3 three different layers to read.
    "num_hidden_layers": 7,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
    "max_position_embeddings": 2048,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}


@pytest.fixture
def tiny(tmp_path):
    """The folder of a small shape, with its EAGLE-3 head's beside it."""
    head = {**TINY, "num_hidden_layers": 1, "draft_vocab_size": 128}
    for name, config in (("tiny", TINY), ("tiny-eagle3", head)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return tmp_path / "tiny"
