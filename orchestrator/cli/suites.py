"""Commands for simulations that lensloop does not run: `propose` and `import`."""

from pathlib import Path

import lensloop
from lensloop.orchestrator.cli.output import print_status
from lensloop.orchestrator.cli.parser import app


@app.command(sort_key=11)
def propose(store: str, /, *, out: Path, config: Path | None = None) -> None:
    """Write the next batch as a table, to run manually.

    Args:
        store: The run's store.
        out: The table: comma-separated if it ends in .csv, otherwise space-separated.
        config: Creates the store if there is none, or else replaces its config.
    """
    if row_count := lensloop.propose(store, out, config=config):
        print(
            f"Wrote {row_count} simulations to {out}. Add their vectors as columns, then: lensloop import {store} TABLE"
        )
    else:
        print_status(lensloop.status(store))


@app.command(name="import", sort_key=12)
def import_simulations(store: str, source: str, /, *, config: Path | None = None) -> None:
    """Add simulations from a table or from another store.

    Args:
        store: The store to add to.
        source: A table of parameters and vectors, a .npz file, or a store.
        config: Creates the store if there is none, or else replaces its config.
    """
    counts = lensloop.import_simulations(store, source, config=config)
    print(
        f"Imported {counts.proposed + counts.added} simulations: {counts.proposed} proposed and {counts.added} others, "
        f"of which {counts.failed} failed. Left out {counts.known} that the store has already."
    )
