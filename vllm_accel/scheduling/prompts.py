"""How often a step holds a prompt.

Each request brings its prompt steps whatever the depth. So they come at a fixed rate for each
token of a reply, and deeper rounds, being fewer, fall on them more often.
"""

HALF_LIFE_STEPS = 128


class PromptRate:
    def __init__(self) -> None:
        self._prompt_steps, self._tokens = 0.0, 1.0

    def observe(self, has_prompt: bool, tokens_per_request: float) -> None:
        factor = 0.5 ** (1 / HALF_LIFE_STEPS)
        self._prompt_steps = self._prompt_steps * factor + (1 if has_prompt else 0)
        self._tokens = self._tokens * factor + tokens_per_request

    def share(self, tokens_per_request: float) -> float:
        """The share of steps that would hold a prompt, if each gave a request this many tokens."""
        return min(1.0, tokens_per_request * self._prompt_steps / self._tokens)
