"""The parts that every tab is built from: a form of fields named after flags, and its events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import gradio as gr

from beam_pipelines.errors import UserError
from trainer.web import views
from trainer.web.messages import FIELD_LABELS
from trainer.web.state import AppState, FormValues

FieldT = TypeVar("FieldT")
Updates: TypeAlias = dict[Any, Any]  # A handler returns new values or updates, keyed by component.

_MIN_FIELD_WIDTH = 115  # In this many pixels, three fields fit side by side.


@dataclass(frozen=True)
class TabContext:
    """What a tab's builder is given. All tabs share everything but `form` and `open_events`."""

    app: AppState
    tab_bar: gr.Tabs
    form: "Form"
    open_events: list[Any]  # These fire when the tab comes into view.
    forms: dict[str, "Form"]  # They are keyed by tab id, so that a result can be handed on.
    # By path, this holds each file's own encoding and columns, which follow it from tab to tab.
    file_settings: gr.JSON
    # These add listeners, and are called once every field of every tab exists.
    deferred_wiring: list[Callable[[], object]]


def form_and_result_columns() -> tuple[gr.Column, gr.Column]:
    with gr.Row(elem_classes="sides"):
        form_column = gr.Column(scale=4, min_width=300, elem_classes=["card", "fields"])
        result_column = gr.Column(scale=6, min_width=300)
    return form_column, result_column


def listen(
    events: Sequence[Any],
    handler: Callable[..., Any],
    inputs: Any,
    outputs: Any,
    js: str | None = None,
) -> Any:
    """Adds a handler. All are quick, so they skip Gradio's queue and its flickering spinners."""
    return gr.on(
        list(events),
        handler,
        inputs,
        outputs,
        js=js,
        queue=False,
        show_progress="hidden",
        trigger_mode="always_last",
        api_visibility="undocumented",
    )


def scroll_to_result(event: Any, result: gr.HTML) -> None:
    """Brings `result` into view after the event, unless the form has been refused."""
    event.then(None, js=f"() => scrollToResult('{result.elem_id}')")


def notice_box() -> gr.HTML:
    """Adds a box that is hidden until `show_notice` fills it."""
    return gr.HTML(apply_default_css=False, visible=False)


def show_notice(notice: str) -> Any:
    """Returns the update that shows a notice in its box, or hides the box if it is blank."""
    return gr.update(value=notice, visible=bool(notice))


def terminal_box(**options: Any) -> gr.Textbox:
    return gr.Textbox(interactive=False, max_lines=12, elem_classes="terminal", **options)


def command_box() -> gr.Textbox:
    return terminal_box(label="The same in a terminal", buttons=["copy"], visible=False)


class Form:
    """A tab's fields, by flag. Its handlers get all their values as one dict."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}

    def add(self, flag: str, component: Callable[..., FieldT], **options: Any) -> FieldT:
        label = FIELD_LABELS.get(flag)
        defaults = {"label": label, "interactive": True, "min_width": _MIN_FIELD_WIDTH}
        field = component(**defaults | options)
        self.fields[flag] = field
        return field

    def number(self, flag: str, value: float | None = None, **options: Any) -> gr.Textbox:
        """Adds a text field that the command parses. A gr.Number cannot start blank: it sends 0."""
        text = "" if value is None else str(value)
        return self.add(flag, gr.Textbox, value=text, max_lines=1, **options)

    def dropdown(self, flag: str, choices: Sequence[Any], **options: Any) -> gr.Dropdown:
        options["filterable"] = options.get("allow_custom_value", False)
        return self.add(flag, gr.Dropdown, choices=list(choices), **options)

    def output_name(self, **options: Any) -> gr.Textbox:
        """Adds the field that names the new dataset or model."""
        return self.add("name", gr.Textbox, placeholder="automatic", max_lines=1, **options)

    def listen(
        self,
        events: Sequence[Any],
        handler: Callable[..., Any],
        outputs: Any,
        extra_inputs: Sequence[Any] = (),
    ) -> Any:
        """Adds a handler that gets the form's values, and then those of `extra_inputs`."""

        def call_with_values(*inputs: Any) -> Any:
            values = {
                flag: None if isinstance(value, str) and not value.strip() else value
                for flag, value in zip(self.fields, inputs, strict=False)
            }
            return handler(values, *inputs[len(values) :])

        return listen(events, call_with_values, [*self.fields.values(), *extra_inputs], outputs)


class ErrorBox:
    """Says why a form cannot be run, for as long as that is so."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self._box = notice_box()
        self._is_visible = gr.State(False)
        self.outputs = [self._box, self._is_visible]

    def show(self, error: Exception) -> Updates:
        notice = views.error_notice(self._app, error)
        return {self._box: show_notice(notice), self._is_visible: True}

    def hide(self) -> Updates:
        return {self._box: show_notice(""), self._is_visible: False}

    def recheck_on_change(self, form: Form, check: Callable[[FormValues], object]) -> None:
        """While an error shows, `check` runs at each change to the form, to update or hide it."""

        def recheck(values: FormValues, is_visible: bool) -> Any:
            if not is_visible:
                return gr.skip()
            try:
                check(values)
            except (UserError, OSError) as error:
                return self.show(error)
            return self.hide()

        changes = [field.change for field in form.fields.values()]
        form.listen(changes, recheck, self.outputs, extra_inputs=[self._is_visible])
