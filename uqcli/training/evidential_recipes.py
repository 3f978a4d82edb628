"""The training recipes of evidential models."""

from typing import Any, NamedTuple

from uqcli.config.types import Evidence, Loss, RecipeName
from uqcli.errors import InputError
from uqcli.training.schedule import DEFAULT_SCHEDULE, Schedule


class Recipe(NamedTuple):
    """Every training setting, except the data and the seed. See docs/evidential.md."""

    schedule: Schedule
    loss: Loss
    evidence: Evidence
    kl_weight: float
    outlier_ratio: float
    """Synthetic outliers per training row."""
    standardize: bool
    bias: bool
    encoder: str | None = None
    """None selects one from the input shape."""
    anneal_epochs: int | None = None
    """None means all epochs."""
    prior: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the keys that checkpoints and snapshots store."""
        return self.schedule.to_dict() | {
            "loss": self.loss,
            "evidence": self.evidence,
            "kl_weight": self.kl_weight,
            "outliers": self.outlier_ratio,
            "standardise": self.standardize,
            "bias": self.bias,
            "encoder": self.encoder,
            "anneal_epochs": self.anneal_epochs,
            "prior": self.prior,
        }


RECIPES: dict[RecipeName, Recipe] = {
    "default": Recipe(
        DEFAULT_SCHEDULE,
        loss="belief",
        evidence="exp",
        kl_weight=0.0,
        outlier_ratio=0.125,
        standardize=True,
        bias=True,
    ),
    "classic": Recipe(
        Schedule(
            epoch_count=4,
            batch_size=256,
            learning_rate=0.001,
            weight_decay=0.005,
            optimizer="adam",
            rate_schedule="constant",
        ),
        loss="squared",
        evidence="softplus",
        kl_weight=1.0,
        outlier_ratio=0.0,
        standardize=False,
        bias=False,
        encoder="lenet",
    ),
}

_RE_EDL_DEFAULTS = {"prior": 0.1, "kl_weight": 0.0}


def build_recipe(name: RecipeName, **overrides: Any) -> Recipe:
    """Return the recipe `name` with the `overrides` that are not None."""
    recipe = RECIPES[name]
    changes = {key: value for key, value in overrides.items() if value is not None}
    if changes.get("loss") == "re-edl":
        changes = _RE_EDL_DEFAULTS | changes
    if changes.get("evidence") == "relu" and recipe.loss == "belief":
        changes.setdefault("loss", "type2")
    schedule = {key: changes.pop(key) for key in Schedule._fields if key in changes}
    recipe = recipe._replace(schedule=recipe.schedule._replace(**schedule), **changes)
    if (recipe.loss, recipe.evidence) == ("belief", "relu"):
        raise InputError(
            "The belief loss has no finite value where ReLU evidence is 0.",
            "Select another --loss or --evidence.",
        )
    return recipe
