"""Ranks a vocabulary, so that the LM head can score the frequent tokens and skip the rest.

No corpus is at hand. But a tokenizer learns the frequent strings of a script first, so within
one script a low id is a frequent token. Across scripts ids say nothing: Chinese often starts
past 100,000. So every script gets a share of the frequent vocabulary.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_accel.observability.startup import note_downgrade

# A script's share grows with its number of tokens to this power. Below 1, because a script
# with few tokens uses each more often.
_SHARE_POWER = 0.75


def rank_vocabulary(config: ModelConfig) -> np.ndarray:
    """`rank_tokens` for a model's own tokenizer."""
    tokenizer = cached_tokenizer_from_config(config)
    if tokenizer is None:
        note_downgrade(
            "with skip_tokenizer_init, the lean drafter assumes that low ids are frequent",
            "Load the tokenizer to draft well in languages whose ids are high.",
        )
        stops = getattr(config.hf_text_config, "eos_token_id", None)
        return rank_tokens(config.get_vocab_size(), [], np.ravel(stops or []).tolist())
    texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return rank_tokens(config.get_vocab_size(), texts, special)


def rank_tokens(vocab_size: int, texts: Iterable[str], special: Iterable[int]) -> np.ndarray:
    """A rank for each id, lower for those more worth scoring. `texts` starts at id 0."""
    # An id with no text comes last.
    ranks = np.arange(vocab_size, 2 * vocab_size, dtype=np.float64)
    scripts, always = defaultdict(list), [token for token in special if token < vocab_size]
    for token, text in zip(range(vocab_size), texts, strict=False):
        # SentencePiece puts its letters, digits and punctuation at the very end.
        if text.isascii() and len(text.strip()) <= 1:
            always.append(token)
        else:
            scripts[_script(text)].append(token)
    for tokens in scripts.values():
        ranks[tokens] = np.arange(len(tokens)) / len(tokens) ** _SHARE_POWER
    ranks[always] = -1
    return ranks


def _script(text: str) -> str:
    """Such as ASCII, LATIN (with accents), CJK or CYRILLIC."""
    if text.isascii():
        return "ASCII"
    letter = next((char for char in text if char.isalpha() and not char.isascii()), None)
    return "SYMBOL" if letter is None else unicodedata.name(letter, "").partition(" ")[0]
