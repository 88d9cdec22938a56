"""From a name as someone typed it to a provider's."""

import re
import unicodedata


def slug(typed: str) -> str:
    """`My Board`, `my_board` and `vkfuse-my-board` are all `my-board`. Empty if it has no Latin letter or digit."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", typed.casefold()) if not unicodedata.combining(each))
    return "-".join(re.findall("[a-z0-9]+", plain)).removeprefix("vkfuse-")
