"""What a model makes of one text. `str` shows it to people, and its fields are its JSON."""

import re
from dataclasses import dataclass, field

SAMPLE_BREAK = "\n---\n"
NO_TEXT, TOO_LONG = "no_text", "too_long"


@dataclass(frozen=True)
class Result:
    text: str
    id: str | None = field(default=None, kw_only=True)  # From a file: its own, or file:position.
    truncated: bool = field(default=False, kw_only=True)  # The model read only its start.
    skipped: str | None = field(default=None, kw_only=True)  # Why there is no answer.

    @property
    def why(self) -> str:
        """`skipped`, for people."""
        return getattr(self, "detail", None) or (self.skipped or "").replace("_", " ")


@dataclass(frozen=True)
class Skipped(Result):
    """Stands in the place of any other result, and has None for each of their answers."""

    detail: str | None = None
    label = probabilities = masks = embedding = outputs = None

    def __str__(self) -> str:
        return shown(f"No answer: {self.why}.")


@dataclass(frozen=True)
class Candidate:
    token: str
    probability: float


@dataclass(frozen=True)
class Filled(Result):
    masks: list[list[Candidate]]  # For each mask, the likeliest first.

    def __str__(self) -> str:
        lines = [shown(self.text)]
        for number, candidates in enumerate(self.masks, 1):
            if len(self.masks) > 1:
                lines.append(f"  [MASK] {number}")
            lines += [f"  {each.probability:6.1%}  {shown(each.token)}" for each in candidates]
        return "\n".join(lines)


@dataclass(frozen=True)
class Classified(Result):
    label: str
    probabilities: dict[str, float]  # By class.

    def __str__(self) -> str:
        return f"{shown(self.label)}\t{self.probabilities[self.label]:.1%}\t{shown(self.text)}"


@dataclass(frozen=True)
class ClassifiedByColumn(Result):
    """Of a model that learnt several label columns."""

    label: dict[str, str]
    probabilities: dict[str, dict[str, float]]

    def __str__(self) -> str:
        cells = [
            f"{column}={label} {self.probabilities[column][label]:.1%}"
            for column, label in self.label.items()
        ]
        return "\t".join(map(shown, [*cells, self.text]))


@dataclass(frozen=True)
class Embedded(Result):
    embedding: list[float]

    def __str__(self) -> str:
        return " ".join(f"{value:.6f}" for value in self.embedding)


@dataclass(frozen=True)
class Written(Result):
    outputs: list[str]  # A BART has one.

    def __str__(self) -> str:
        return shown(self.outputs[0])


@dataclass(frozen=True)
class Continued(Written):
    """Each output is one sample of what follows the text."""

    def __str__(self) -> str:
        bare = self.text.rstrip(" ")  # The space that ends a prompt is part of the next word.
        samples = ((bare if x.startswith(" ") else self.text) + x for x in self.outputs)
        return shown_in_lines(SAMPLE_BREAK.join(samples))


def shown_in_lines(text: str) -> str:
    return re.sub(r"[^\n\t]+", lambda run: shown(run[0]), text)


def shown(text: str) -> str:
    """On one line. Control characters in a post must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
