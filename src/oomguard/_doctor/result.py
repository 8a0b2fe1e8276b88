"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str

    @staticmethod
    def of(name: str, holds: bool, detail: str) -> "Check":
        return Check(name, "ok" if holds else "failed", detail)
