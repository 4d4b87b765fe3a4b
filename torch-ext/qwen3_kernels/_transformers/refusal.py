"""The error for what our engine cannot do exactly as transformers does."""

from typing import NoReturn


class Refusal(NotImplementedError):
    @property
    def cause(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"generate does not support {self.cause}; use model.generate for this"


def refuse(cause: str) -> NoReturn:
    raise Refusal(cause)
