"""The one exception that reaches users as a message instead of a traceback."""


class UserError(Exception):
    """A mistake the user can mend. The message says what, where and how, in a line or two.

    The message is for people, and no code may parse it. A caller that needs to tell one mistake
    from another looks at `code`, and at `flag`, the name of the option that would mend it.
    """

    def __init__(self, message: str, *, code: str | None = None, flag: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.flag = flag

    def _render_traceback_(self) -> list[str]:
        """Returns the lines that IPython and Jupyter show in place of a traceback."""
        return [f"UserError: {self}"]
