"""The one error that commands show without a traceback."""


class UserError(Exception):
    """Something that the operator can put right. Each problem is one line: its cause and its cure."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)
