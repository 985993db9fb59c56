"""The read-only API. It needs nothing outside the store."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.analyses import read_analyses
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.state.status import read_check, read_status
from lensloop.storage.layout import Status
from lensloop.storage.reader import Store

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

    from lensloop.learners.analysis.likelihood import Likelihood
    from lensloop.learners.posterior.stored import Posterior
    from lensloop.orchestrator.interpret.likelihood import Analysis
    from lensloop.orchestrator.views.model.overlays import ChainSources

DEFAULT_SAMPLES = 40_000


class Run:
    """The results in a store. Each attribute reads the store again, so it follows a run in progress."""

    def __init__(self, location: Location) -> None:
        """Open the store at `location`, a path or an S3 URL."""
        self._store = Store(location)

    def __repr__(self) -> str:
        return f"lensloop.open({self._store.location!r})"

    def _repr_html_(self) -> str:
        from lensloop.orchestrator.formatting.notebook import format_run_html  # Deferred: it loads pydantic.

        return format_run_html(self._store.location, self.status())

    @property
    def store(self) -> Store:
        """The low-level reader, refreshed."""
        self._store.refresh()
        return self._store

    @property
    def simulations(self) -> xarray.Dataset:
        """The rows that have a parameter point. Data vectors load lazily, and are NaN unless their row is done."""
        return RunReader(self.store).open_simulations()

    @property
    def config(self) -> dict[str, Any]:
        """The current settings, with their defaults."""
        return RunReader(self.store).config.settings

    @property
    def observed(self) -> np.ndarray:
        """The observed data vector, (feature,)."""
        return RunReader(self.store).read_observed()

    @property
    def posterior(self) -> Posterior:
        """The latest round's posterior."""
        return RunReader(self.store).read_posterior()

    @property
    def likelihood(self) -> Likelihood:
        """The latest round's likelihood, of any parameters and any data vector."""
        from lensloop.orchestrator.interpret.likelihood import read_likelihood  # Deferred: it loads SciPy.

        return read_likelihood(RunReader(self.store))

    @property
    def analyses(self) -> dict[str, Analysis]:
        """The named analyses of the latest round, each with its `posterior` and `likelihood`; "baseline" is the run."""
        from lensloop.orchestrator.interpret.likelihood import Analysis  # Deferred: it loads SciPy.

        reader = RunReader(self.store)
        return {name: Analysis(reader, record) for name, record in read_analyses(reader)[0].items()}

    def round(self, index: int = -1) -> xarray.Dataset:
        """Return the arrays and attributes of round `index`. A negative `index` counts from the end."""
        return RunReader(self.store).open_round(index)

    def maps(self, row: int) -> dict[str, np.ndarray]:
        """Return the maps of the finished simulation in `row`, by name. They need `simulator.keep_maps`."""
        store = self.store
        if list(store.column("status", row, row + 1)) != [Status.DONE] or not store.backend.list_directory(
            f"maps/{row}"
        ):
            raise InputError(
                f"{store.location} has no maps for row {row}; they are stored with simulator.keep_maps = true"
            )
        return {name: values for name, (_, values) in store.record(f"maps/{row}")[0].items()}

    def status(self) -> dict[str, Any]:
        """Return the object that `lensloop status --json` prints."""
        return read_status(self._store)

    def check(self) -> dict[str, Any]:
        """Return the object that `lensloop check --json` prints."""
        return read_check(self._store)

    def export(self, root: Location, samples: int = DEFAULT_SAMPLES) -> None:
        """Write the posterior as a GetDist chain.

        Args:
            root: The files are ROOT.txt, ROOT.paramnames and ROOT.ranges.
            samples: The number of equally weighted rows.
        """
        from lensloop.orchestrator.interpret.chain_export import export_posterior  # Deferred: it loads SciPy.

        export_posterior(RunReader(self.store), root, samples)

    def plot(self, path: Location, params: Sequence[str] | None = None, *, overlay: ChainSources = ()) -> None:
        """Save the corner plot.

        Args:
            path: The file, whose extension selects the format.
            params: The parameters to plot.
            overlay: Chains or stores to draw with the posterior.
        """
        from lensloop.orchestrator.plotting.render import save_figure  # Deferred: it loads Matplotlib.

        save_figure(self.figure(params=params, overlay=overlay), path)

    def figure(
        self, name: str = "corner", params: Sequence[str] | None = None, *, round: int = -1, overlay: ChainSources = ()
    ) -> Figure:
        """Draw one of the report's plots.

        Args:
            name: `corner`, or a chart's name from docs/monitoring.md.
            params: The parameters of the corner plot. For a chart, the first two are its axes.
            round: The round's index. A negative one counts from the end.
            overlay: Chains or stores to draw with the posterior.
        """
        from lensloop.orchestrator.views.figures import draw_named_figure  # Deferred: it loads Matplotlib.

        return draw_named_figure(self._store, name, params, round, overlay)


def open(store: Location) -> Run:
    """Open `store`, on disk or on S3, during or after its run."""
    return Run(store)


def status(store: Location) -> dict[str, Any]:
    """Return the object that `lensloop status --json` prints for `store`."""
    return Run(store).status()


def check(store: Location) -> dict[str, Any]:
    """Return the object that `lensloop check --json` prints for `store`."""
    return Run(store).check()


def export(store: Location, chain: Location, samples: int = DEFAULT_SAMPLES) -> None:
    """Write a store's posterior as a GetDist chain.

    Args:
        store: The store's path or URL.
        chain: The root of the chain's files.
        samples: The number of equally weighted rows.
    """
    Run(store).export(chain, samples)
