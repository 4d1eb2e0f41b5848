"""The `light` profile: what the published tweet models do, as rules that fit in tokenizer.json."""

from collections.abc import Callable, Sequence
from typing import Any

from .identifiers import MASKING_RULES, Rule, apply_rules
from .scripts import WHITE_SPACE, capital_rules

# White space goes first, so that a number reads the same however its groups were spaced.
_RULES = (
    Rule(f"[{WHITE_SPACE}\uffff]++", " ", r"[^\S ]|  |\uffff"),
    *MASKING_RULES,
    Rule(r"\A | \Z", "", r"\A | \Z"),
)


def mask_and_tidy(texts: Sequence[str]) -> list[str]:
    return [apply_rules(_RULES, text) for text in texts]


class LightNormalizer:
    """Masks identifiers, tidies white space, and leaves the rest as it was typed."""

    def __init__(
        self,
        lowercase: bool,
        language: str,
        mask: Callable[[Sequence[str]], list[str]] = mask_and_tidy,
    ) -> None:
        self._lowercase, self._mask = lowercase, mask
        # The tokenizers library lowers a letter at a time, so it knows no final sigma.
        capitals = [("Σ", "σ"), *capital_rules(language)] if lowercase else []
        self._capital_rules = tuple(Rule(old, new, old) for old, new in capitals)
        self.rules = (*_RULES, *self._capital_rules)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        masked = self._mask(texts)
        if not self._lowercase:
            return masked
        return [apply_rules(self._capital_rules, text).lower() for text in masked]

    def to_json(self) -> dict[str, Any]:
        """Returns the same steps as the `normalizer` of a tokenizer.json."""
        steps: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"Regex": rule.pattern}, "content": rule.replacement}
            for rule in self.rules
        ]
        if self._lowercase:
            steps.append({"type": "Lowercase"})
        return {"type": "Sequence", "normalizers": steps}
