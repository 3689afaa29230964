from shardsim.errors import StrategyError
from shardsim.graph.source import user_line

RULES = "mindspore-1.3"


class Refusal(StrategyError):
    """shardsim could do this, but MindSpore 1.3 would not."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(f"{place or user_line()}\n  MindSpore 1.3 refuses this: {cause}.")
