"""From a name as someone typed it to a provider's."""

import re
import unicodedata


def slug(typed: str) -> str:
    """`My Board`, `my_board` and `vkfuse-my-board` are all `my-board`. Accents go, and other letters stay."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", typed.casefold()) if not unicodedata.combining(each))
    return "-".join(re.findall(r"[^\W_]+", plain)).removeprefix("vkfuse-")
