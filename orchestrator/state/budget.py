"""Count a store's rows against its budget."""

from lensloop.storage.layout import Manifest


def count_proposed_rows(manifest: Manifest) -> int:
    """Count the rows of `manifest` that are charged to the budget."""
    return sum(entry["size"] - entry["cheap"] for entry in manifest.rounds)


def count_imported_rows(manifest: Manifest) -> int:
    """Count the rows of `manifest` that no round proposed. They cost no budget."""
    return sum(entry["size"] for entry in manifest.imports)


def count_unspent_rows(manifest: Manifest, budget: int) -> int:
    """Count the rows of `budget` that rounds after those of `manifest` will propose: 0 once the tolerance is met."""
    has_batches = not manifest.schedule or any(size for _, size in manifest.schedule["steps"])
    return max(budget - count_proposed_rows(manifest), 0) if has_batches else 0
