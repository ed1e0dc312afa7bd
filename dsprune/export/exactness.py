"""An export gives the model's answers, or is refused unless the user has accepted the difference."""

from collections.abc import Sequence

from dsprune.errors import UserError


def refuse_differences(differences: Sequence[str], runtime: str, option: str) -> None:
    if differences:
        listed = "".join(f"\n  - {difference}" for difference in differences)
        raise UserError(
            f"In {runtime} this model can answer otherwise than in transformers:{listed}\nTo accept that, add {option}."
        )
