"""The error for what generate cannot do exactly as transformers does."""

from typing import NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"generate does not support {what}; use model.generate for this")
