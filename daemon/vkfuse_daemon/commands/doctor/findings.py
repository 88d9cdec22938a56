"""What one check has to say."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# Advice is for an optional thing that is absent. A fault is something that should work and does not.
Level: TypeAlias = Literal["ok", "advice", "FAULT"]


@dataclass(frozen=True)
class Finding:
    level: Level
    subject: str
    text: str
    cure: str | None = None

    def __str__(self) -> str:
        margin = f"{self.level:<8}{self.subject:<12} "
        lines = [*self.text.splitlines(), *([f"cure: {self.cure}"] if self.cure else [])]
        return margin + f"\n{' ' * len(margin)}".join(lines)
