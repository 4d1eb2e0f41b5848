"""Starts rondine-ui, and uses it through Chromium as a person would."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass

PATIENCE = 180_000  # Milliseconds. Only a failing test waits this long.


@dataclass
class Server:
    process: subprocess.Popen
    url: str  # This is the address that it printed.

    @property
    def origin(self):
        return self.url.partition("/?")[0]


@contextlib.contextmanager
def serving(workdir, *flags, **environment):
    command = [sys.executable, "-m", "trainer.ui", "--port=0", f"--workdir={workdir}", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            words = process.stdout.readline().split()
            assert words, "rondine-ui ended before it listened"
            yield Server(process, words[1])
        finally:
            process.terminate()


@contextlib.contextmanager
def chromium(path):
    from playwright.sync_api import expect, sync_playwright

    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = [f"--disable-{what}" for what in quiet]
    flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Visitor:
    """Finds things by the words on the screen."""

    def __init__(self, browser, url):
        self.page = browser.new_context(viewport={"width": 1360, "height": 900}).new_page()
        self.page.set_default_timeout(PATIENCE)
        self.requests, self.dialogs = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("dialog", lambda dialog: (self.dialogs.append(dialog), dialog.dismiss()))
        self.url = url
        self.page.goto(url)

    def see(self, selector):
        return self.page.locator(selector).filter(visible=True)

    def field(self, label, of=None):
        """`of` is a part of a file's path, or the flag of a list that holds one file."""
        starts = re.compile(rf"^\s*{label}\b")  # A field's hint is part of its label.
        scope = self.page
        if of:
            named = self.page.locator(".file-settings").filter(has_text=of)
            scope = named if "." in of else self.page.locator(f"#settings-{of}")
        return scope.get_by_label(starts).and_(self.see("input, textarea"))

    def type(self, label, text):
        """Gradio sets a field's first value again just before it is first painted. A person cannot
        type sooner than that, but Playwright's `fill` can."""
        self.field(label).wait_for()
        self.page.evaluate("new Promise(requestAnimationFrame)")
        self.field(label).fill(text)

    def button(self, name):
        return self.page.get_by_role("button", name=name).filter(visible=True).first

    def open(self, tab):
        self.page.get_by_role("tab", name=tab, exact=True).click()

    def choose(self, label, option, of=None):
        self.field(label, of).click()
        self.page.get_by_role("option", name=option).first.click()
        self.page.keyboard.press("Escape")

    def enter(self, label, text):
        """Types into a list's field, key by key, and presses Enter."""
        self.type(label, "")
        self.field(label).press_sequentially(text)
        self.field(label).press("Enter")

    def upload(self, path, field="input"):
        with self.page.expect_file_chooser() as chooser:
            self.see(f"#upload-{field}").click()
        chooser.value.set_files(path)
