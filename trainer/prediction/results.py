"""A model's answer for one text. `str` shows it to people, and its fields are its JSON."""

import re
from dataclasses import dataclass, field

SAMPLE_BREAK = "\n---\n"

# The reasons for which a model skips a text.
NO_TEXT = "no_text"
TOO_LONG = "too_long"


@dataclass(frozen=True)
class Result:
    """The fields that every kind of answer has."""

    text: str
    id: str | None = field(default=None, kw_only=True)  # The post's, if it came from a file.
    truncated: bool = field(default=False, kw_only=True)  # The model read only its start.
    skipped: str | None = field(default=None, kw_only=True)  # The reason for no answer.
    labelled_by: str | None = field(default=None, kw_only=True)  # With --teacher, which model.

    @property
    def why(self) -> str:
        """The reason why the text was skipped, in words for people."""
        return getattr(self, "detail", None) or (self.skipped or "").replace("_", " ")


@dataclass(frozen=True)
class Skipped(Result):
    """Stands in the place of any other result, and has None for each of their answers."""

    detail: str | None = None
    label = probabilities = score = masks = embedding = outputs = None

    def __str__(self) -> str:
        return printable_line(f"No answer: {self.why}.")


@dataclass(frozen=True)
class Candidate:
    """A token that could stand in a mask's place."""

    token: str
    probability: float


@dataclass(frozen=True)
class Filled(Result):
    """The answer of a masked language model."""

    masks: list[list[Candidate]]  # One list for each mask, with the likeliest first.

    def __str__(self) -> str:
        lines = [printable_line(self.text)]
        for number, candidates in enumerate(self.masks, 1):
            if len(self.masks) > 1:
                lines.append(f"  [MASK] {number}")
            lines += [
                f"  {candidate.probability:6.1%}  {printable_line(candidate.token)}"
                for candidate in candidates
            ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Classified(Result):
    """The answer of a classifier with one label column. The probabilities are by class."""

    label: str
    probabilities: dict[str, float]

    def __str__(self) -> str:
        cells = [self.label, f"{self.probabilities[self.label]:.1%}", self.text]
        return "\t".join(map(printable_line, cells))


@dataclass(frozen=True)
class Labelled(Result):
    """The labels that apply to a text, which may be none, and the probability of each label."""

    label: list[str]
    probabilities: dict[str, float]

    def __str__(self) -> str:
        cells = [_described(self.label, self.probabilities), self.text]
        return "\t".join(map(printable_line, cells))


@dataclass(frozen=True)
class Scored(Result):
    """The answer of a model that has learnt one column of scores."""

    score: float

    def __str__(self) -> str:
        return f"{_described(self.score, {})}\t{printable_line(self.text)}"


@dataclass(frozen=True)
class ClassifiedByColumn(Result):
    """The answer of a classifier with several label columns. Both fields are by column."""

    label: dict[str, str | list[str] | float]
    probabilities: dict[str, dict[str, float]]  # A score has none.

    def __str__(self) -> str:
        cells = [
            f"{column}={_described(label, self.probabilities[column])}"
            for column, label in self.label.items()
        ]
        return "\t".join(map(printable_line, [*cells, self.text]))


@dataclass(frozen=True)
class Embedded(Result):
    """A text's embedding, which has length 1."""

    embedding: list[float]

    def __str__(self) -> str:
        return " ".join(f"{value:.6f}" for value in self.embedding)


@dataclass(frozen=True)
class Written(Result):
    """Generated text. A BART gives one output."""

    outputs: list[str]

    def __str__(self) -> str:
        return printable_line(self.outputs[0])


@dataclass(frozen=True)
class Continued(Written):
    """The answer of a GPT. Each output is one sample of what follows the text."""

    def __str__(self) -> str:
        samples = [
            # A space that ends the prompt is part of the next word, and is not shown twice.
            (self.text.rstrip(" ") if output.startswith(" ") else self.text) + output
            for output in self.outputs
        ]
        return printable_text(SAMPLE_BREAK.join(samples))


def _described(answer: str | list[str] | float, probabilities: dict[str, float]) -> str:
    """Returns a score, or each label with its probability."""
    if isinstance(answer, float):
        return f"{answer:.6g}"
    labels = [answer] if isinstance(answer, str) else answer
    return ", ".join(f"{label} {probabilities[label]:.1%}" for label in labels)


def printable_text(text: str) -> str:
    """Returns a text without control characters, except for its line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda run: printable_line(run[0]), text)


def printable_line(text: str) -> str:
    """Returns a text on one line, without control characters that could drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
