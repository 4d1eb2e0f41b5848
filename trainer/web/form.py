"""Fields that are named after flags, and handlers that get them as one dict."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gradio as gr

from trainer.web.labels import LABELS
from trainer.web.plans import Values

FieldT = TypeVar("FieldT")

_NARROW = 110  # Pixels: three fields fit side by side.


def on(triggers: Sequence[Any], handler: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    """Handlers are quick, so they skip Gradio's queue, and its spinners, which would flicker."""
    return gr.on(
        list(triggers),
        handler,
        inputs,
        outputs,
        queue=False,
        show_progress="hidden",
        trigger_mode="always_last",
        api_visibility="undocumented",
    )


def update(sent: Any, value: Any, **others: Any) -> Any:
    """Leaves out a value that is as the page `sent` it, as it would undo what was typed since."""
    return gr.update(**others) if value == sent else gr.update(value=value, **others)


class Form:
    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}

    def add(self, flag: str, kind: Callable[..., FieldT], **options: Any) -> FieldT:
        defaults = {"label": LABELS.get(flag), "interactive": True, "min_width": _NARROW}
        self.fields[flag] = field = kind(**defaults | options)
        return field

    def number(self, flag: str, value: float | None = None, **options: Any) -> gr.Textbox:
        """Text, for the command to parse: a gr.Number cannot start blank, and would send 0."""
        shown = "" if value is None else str(value)
        return self.add(flag, gr.Textbox, value=shown, max_lines=1, **options)

    def choice(self, flag: str, choices: Sequence[Any], **options: Any) -> gr.Dropdown:
        options["filterable"] = options.get("allow_custom_value", False)
        return self.add(flag, gr.Dropdown, choices=list(choices), **options)

    def name(self) -> gr.Textbox:
        return self.add("name", gr.Textbox, placeholder="automatic", max_lines=1)

    def on(self, triggers: Sequence[Any], handler: Callable[[Values], Any], outputs: Any) -> Any:
        """A field that is left blank is None, which leaves its flag out."""

        def with_values(*given: Any) -> Any:
            values = dict(zip(self.fields, given, strict=True))
            blank = [flag for flag, x in values.items() if isinstance(x, str) and not x.strip()]
            return handler(values | dict.fromkeys(blank))

        return on(triggers, with_values, list(self.fields.values()), outputs)
