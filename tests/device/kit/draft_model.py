"""A drafter that is a language model of its own: the target's first layer, and no other."""

import torch
import transformers
from torch import nn

from tests.device.kit.targets import target_config


class DraftModel(nn.Module):
    def __init__(self, target, recipe):
        super().__init__()
        config = target_config(recipe, num_hidden_layers=1)
        self.body = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.body.eval().load_state_dict(target.state_dict(), strict=False)

    def export(self):
        return {"architectures": [type(self.body).__name__]}, self.body.state_dict()

    def draft_logits(self, tokens, hidden_states, rounds):
        texts = [tokens[: round_.known] + round_.drafts[:-1] for round_ in rounds]
        return [
            self.body(torch.tensor([text])).logits[0, round_.known - 1 :]
            for text, round_ in zip(texts, rounds, strict=True)
        ]
