"""Shows a job: its state, its results as they come, Stop and Resume, its command and its log."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gradio as gr
from markupsafe import Markup

from beam_pipelines.errors import UserError
from trainer.web import views
from trainer.web.commands import as_shell_script
from trainer.web.form import (
    ErrorBox,
    Form,
    TabContext,
    Updates,
    command_box,
    listen,
    scroll_to_result,
    show_notice,
    terminal_box,
)
from trainer.web.jobs import Job
from trainer.web.state import AppState, FormValues, JobBuilder

_REFRESH_SECONDS = 2
_LOG_CHARACTERS = 10_000


class NextStep(NamedTuple):
    """A button that takes a result to another tab."""

    label: str
    field: str  # The tab's id and the flag that receives the result, as in "train.data".
    is_offered: Callable[[str], bool] = lambda output: True


def hand_on(tab: TabContext, button: gr.Button, field: str, source: Any, output_of: Any) -> None:
    """Makes `button` open the tab of `field`, and put `output_of` the value of `source` in it."""
    tab_id, flag = field.split(".")

    def wire() -> None:
        target = tab.forms[tab_id].fields[flag]

        def open_tab(value: Any) -> Any:
            if not (output := output_of(value)):
                return gr.skip()
            return gr.Tabs(selected=tab_id), [output] if target.multiselect else output

        listen([button.click], open_tab, source, [tab.tab_bar, target])

    tab.deferred_wiring.append(wire)


class JobPanel:
    """The result side of a tab. Every button acts on the job that is shown.

    Each browser keeps two job ids, which most handlers get: `shown_id`, and `submitted_id` for the
    job that its form started last.
    """

    def __init__(
        self,
        tab: TabContext,
        kind: str,
        render_result: Callable[[AppState, Job], Markup],
        *,
        placeholder: str = "",
        next_steps: Sequence[NextStep] = (),
        has_history: bool = True,
    ) -> None:
        """Adds the panel to the page. `placeholder` is shown until there is a job.

        Without `has_history`, a job cannot be resumed, has no log, and shows its state only if it
        fails.
        """
        self._app = tab.app
        self._kind = kind
        self._render_result = render_result
        self._placeholder = placeholder
        self._has_history = has_history

        self._shown_id = gr.State(None)
        self._submitted_id = gr.State(None)
        # The buttons stand above the result, so that they stay in place while it grows.
        self._status = gr.HTML(apply_default_css=False, elem_id=f"{kind}-job")
        hidden_button = partial(gr.Button, size="md", visible=False)
        with gr.Row(elem_classes="actions"):
            self._stop_button = hidden_button("Stop")
            self._resume_button = hidden_button("Resume")
            self._retry_button = hidden_button("Try again")
            self._next_buttons = {step: hidden_button(f"{step.label} →") for step in next_steps}
        self._body = gr.HTML(apply_default_css=False, elem_id=f"{kind}-result")
        self._command = command_box()
        with gr.Accordion("Log and earlier runs", open=False, visible=False) as self._history:
            self._log = terminal_box(label="Log", lines=4)
            self._runs = gr.Dropdown(label="Run", interactive=True, allow_custom_value=True)
        self._timer = gr.Timer(_REFRESH_SECONDS, active=False)
        self._outputs = [
            self._shown_id,
            self._submitted_id,
            self._status,
            self._body,
            self._stop_button,
            self._resume_button,
            self._retry_button,
            *self._next_buttons.values(),
            self._command,
            self._history,
            self._log,
            self._runs,
            self._timer,
        ]

        ids = [self._shown_id, self._submitted_id]
        listen(tab.open_events, self._select, ids, self._outputs)
        listen([self._runs.input], self._select, [self._runs, self._submitted_id], self._outputs)
        listen([self._timer.tick], self._refresh, ids, self._outputs)
        listen([self._stop_button.click], self._stop, ids, self._outputs)
        listen([self._resume_button.click], self._resume, ids, self._outputs)
        for step, button in self._next_buttons.items():
            hand_on(tab, button, step.field, self._shown_id, self._output_of)

    def start_on_click(
        self,
        button: gr.Button,
        form: Form,
        build_job: JobBuilder,
        error_box: ErrorBox,
        updates_on_start: Updates | None = None,
    ) -> None:
        """Makes `button` and Try again start the form's job, or show why it cannot start."""
        other_updates = updates_on_start or {}

        def start(values: FormValues) -> Updates:
            try:
                job = self._app.start_job(self._kind, build_job, values)
            except (UserError, OSError) as error:
                return error_box.show(error)
            panel_updates = self._select(job.id, job.id) | {self._submitted_id: job.id}
            return error_box.hide() | panel_updates | other_updates

        outputs = [*error_box.outputs, *self._outputs, *other_updates]
        started = form.listen([button.click, self._retry_button.click], start, outputs)
        scroll_to_result(started, self._status)
        error_box.recheck_on_change(form, partial(build_job, self._app))

    def _output_of(self, job_id: str | None) -> str | None:
        job = self._app.jobs.get(job_id)
        return job.output if job else None

    def _select(self, shown_id: str | None, submitted_id: str | None) -> Updates:
        """Shows the job with `shown_id`, or the latest if there is no such job."""
        jobs = self._app.jobs.of_kind(self._kind)
        if shown_id not in [job.id for job in jobs]:
            shown_id = jobs[0].id if jobs else None
        runs = gr.update(choices=[(job.name, job.id) for job in jobs], value=shown_id)
        return self._refresh(shown_id, submitted_id) | {self._shown_id: shown_id, self._runs: runs}

    def _stop(self, shown_id: str | None, submitted_id: str | None) -> Updates:
        if job := self._app.jobs.get(shown_id):
            self._app.jobs.stop(job)
        return self._refresh(shown_id, submitted_id)

    def _resume(self, shown_id: str | None, submitted_id: str | None) -> Updates:
        job = self._app.jobs.get(shown_id)
        try:
            if job and job.state in ("stopped", "failed"):
                # This server may have been started with fewer folders than the job's was.
                self._app.folders.resolve(job.output)
                self._app.jobs.start(job)
        except (UserError, OSError) as error:
            return self._refresh(shown_id, submitted_id, views.error_notice(self._app, error))
        return self._refresh(shown_id, submitted_id)

    def _refresh(self, shown_id: str | None, submitted_id: str | None, notice: str = "") -> Updates:
        """Returns the updates that show the job as it stands, below `notice`."""
        app = self._app
        job = copy.copy(app.jobs.get(shown_id))  # The original's state may change at any time.
        if not job:
            body = views.notice(self._placeholder, "empty") if self._placeholder else ""
            timer = gr.Timer(self._timer.value, active=False)
            return {self._status: show_notice(""), self._body: body, self._timer: timer}
        has_output = job.state == "done"
        try:
            if has_output and not os.path.exists(app.folders.resolve(job.output)):
                raise UserError(f"{job.output} has been moved or deleted.")
            result = self._render_result(app, job)
        except (UserError, OSError) as error:
            result = views.error_notice(app, error)
            has_output = False
        status = views.job_status(app, job) if self._has_history or job.state == "failed" else ""
        # A reload empties the form, so a job that failed can then only be run as it was.
        can_retry = job.state == "failed" and job.id == submitted_id
        can_resume = job.state in ("stopped", "failed") and not can_retry
        script = as_shell_script(app.folders.workdir, job.commands)
        offered = [
            step for step in self._next_buttons if has_output and step.is_offered(job.output)
        ]
        return {
            self._status: show_notice(Markup().join([notice, status])),
            self._body: result,
            self._stop_button: gr.update(visible=job.is_active, interactive=job.state == "running"),
            self._resume_button: gr.update(visible=self._has_history and can_resume),
            self._retry_button: gr.update(visible=self._has_history and can_retry),
            **{
                button: gr.update(
                    visible=step in offered,
                    variant="primary" if step in offered[:1] else "secondary",
                )
                for step, button in self._next_buttons.items()
            },
            self._command: gr.update(visible=True, value=script),
            self._history: gr.update(visible=self._has_history),
            self._log: app.jobs.log(job)[-_LOG_CHARACTERS:].strip(),
            self._timer: gr.Timer(self._timer.value, active=job.is_active),
        }
