"""`[budget]`."""

from lensloop.orchestrator.config.schema.common import Count, PositiveNumber, Table


class BudgetSettings(Table):
    """How many simulations a run may spend, and when it stops."""

    simulations: Count
    tolerance: PositiveNumber | None = None
    """Stop once the error of each parameter of interest is below this, in σ."""
    lag: Count | None = None
    """Rows that may still be running when a round starts."""
    cheap_ratio: Count = 15
    """Simulations of `[cheap_simulator]` for each one that the budget counts."""
