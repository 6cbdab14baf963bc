"""The one error that commands show without a traceback."""


class UserError(Exception):
    """A mistake that the operator can correct. Each problem is one line, with its cause and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)
