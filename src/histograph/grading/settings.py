"""Everything that decides how a grader is built and trained."""

from dataclasses import dataclass, replace

from histograph.errors import UsageError
from histograph.options import Decision, DenoiserName, ModelName, Preset, require_choice


@dataclass(frozen=True)
class Settings:
    model: ModelName = "graph-transformer"
    denoiser: DenoiserName = "closed-form"
    width: int = 64
    clusters: int = 8
    blocks: int = 1
    heads: int = 8
    dropout: float = 0.25
    residual: bool = True
    """Add each tile's own projection to the GCN's output, and average rather than sum in each cluster."""
    standardise: bool = True
    whole_image: bool = True
    """Use a plain image's whole-image vector beside its tiles."""
    summary_head: bool = True
    ordinal: bool = True
    """For three or more ordered classes, penalise the distance between grades in the loss."""
    decision: Decision = "kappa"
    """How such a grade is chosen from its probabilities."""
    averaging: float = 0.95
    """The decay of the running average of the weights, which is what is kept. 0 keeps the weights themselves."""
    learning_rate: float = 1e-3
    weight_decay: float = 5e-5
    epochs: int = 60
    patience: int | None = 10
    """Epochs without a better validation loss before stopping. None trains for all epochs and keeps the last."""
    batch_size: int = 16


PAPER = Settings(
    clusters=100,
    blocks=3,
    dropout=0.0,
    residual=False,
    standardise=False,
    whole_image=False,
    summary_head=False,
    ordinal=False,
    decision="most-probable",
    averaging=0.0,
    patience=None,
    batch_size=8,
)


def choose_settings(
    model: ModelName,
    preset: Preset,
    denoiser: DenoiserName = "closed-form",
    epochs: int | None = None,
    summary_head: bool | None = None,
    decision: Decision | None = None,
) -> Settings:
    """A preset with the user's changes. Baselines have no summary head unless it is asked for."""
    require_choice("--model", model, ModelName)
    require_choice("--preset", preset, Preset)
    require_choice("--denoiser", denoiser, DenoiserName)
    require_choice("--decision", decision or "kappa", Decision)
    if epochs is not None and epochs < 1:
        raise UsageError(f"--epochs is {epochs}. Give 1 or more.")
    base = PAPER if preset == "paper" else Settings()
    ours = model == "graph-transformer"
    return replace(
        base,
        model=model,
        denoiser=denoiser if ours else "none",
        decision=decision or base.decision,
        epochs=epochs or base.epochs,
        summary_head=base.summary_head and ours if summary_head is None else summary_head,
    )
