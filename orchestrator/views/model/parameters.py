"""The parameters of one config as the views show them: priors, a mock's truth, densities and simulated points."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.priors.parameters import PRIOR_KINDS, compute_s_8
from lensloop.orchestrator.formatting.labels import Label, make_parameter_label
from lensloop.orchestrator.plotting.chart import Range
from lensloop.orchestrator.plotting.density import (
    Density,
    Density1D,
    Density2D,
    compute_mesh_nodes,
    estimate_chain_density,
    estimate_density,
)
from lensloop.orchestrator.state.poller import StorePoller
from lensloop.storage.chains.names import resolve_quantity

if TYPE_CHECKING:
    from lensloop.orchestrator.interpret.overlay import ChainSamples

type Pair = tuple[str, str]
"""The parameters on the x and y axes. The same name twice selects that parameter's marginal."""

GRID_SAMPLE_COUNT = 100_000
_DENSITY_ARRAYS = ("samples", "sample_member", "grid_edges", "grid_mass", "grid_disagreement")


def list_dimensions(pair: Pair) -> list[str]:
    """Return the one or two distinct names in `pair`."""
    return list(dict.fromkeys(pair))


class ParameterViewModel:
    """Methods that depend on the posterior or on simulated points raise `InputError` while the store is blind."""

    def __init__(self, poller: StorePoller, overlays: Mapping[str, ChainSamples]) -> None:
        """Describe the current config of `poller`, with the chains of `overlays`, by title."""
        self._poller, self.overlays = poller, overlays
        self._space = space = poller.reader.config.space
        self.names = space.reported
        self.ranges: dict[str, Range] = {name: space.ranges[name] for name in self.names}
        mock = poller.reader.config.mock or {}
        is_mock = set(space.names) <= mock.keys()
        self.truth = space.get_parameter_values(np.array([mock[name] for name in space.names])) if is_mock else {}
        self._get_posterior = lru_cache(4)(self._read_posterior)
        self.get_density = lru_cache(16)(self._compute_density)
        """Given a round's index and a pair: the density of the posterior, then that of each member."""

    @property
    def default_pairs(self) -> list[Pair]:
        inferred = self._space.inferred
        if {"omega_m", "sigma_8"} <= set(inferred):
            return [("omega_m", "sigma_8"), ("omega_m", "s_8")]
        names = {resolve_quantity(name): name for name in reversed(self.names)}
        pairs = [(names["Ωm"], names[key]) for key in ("S8", "σ8") if {"Ωm", key} <= names.keys()]
        return pairs if pairs and len(self.names) > 2 else [(inferred[0], inferred[:2][-1])]

    def get_label(self, name: str) -> Label:
        """Return the label of the parameter `name`."""
        return make_parameter_label(name, self._space.latex.get(name, ""))

    def select_leading_names(self, max_count: int) -> list[str]:
        """Select at most `max_count` of `names`, in their order, giving priority to those of `default_pairs`."""
        preferred = {name for pair in self.default_pairs for name in pair}
        selected = sorted(self.names, key=lambda name: name not in preferred)[:max_count]
        return [name for name in self.names if name in selected]

    def get_prior(self, name: str) -> tuple[str, Range]:
        """Return the kind of the prior of `name` and its two arguments. Without a prior: "derived" and its range."""
        if prior := self._space.priors.get(name):
            kind = next(kind for kind in PRIOR_KINDS if getattr(prior, kind))
            return kind, prior.normal or prior.support
        return "derived", self.ranges[name]

    def get_truncation(self, name: str) -> Range | None:
        """Return the `bounds` of `name`, if they truncate a normal prior or a derived parameter."""
        can_truncate = self.get_prior(name)[0] in ("normal", "derived")
        return getattr(self._space.entries.get(name), "bounds", None) if can_truncate else None

    def get_prior_extent(self, name: str) -> Range:
        """Return the range of the prior of `name`, limited to 4σ for a normal prior."""
        (low, high), (kind, (mean, std)) = self.ranges[name], self.get_prior(name)
        if kind == "normal" and low < mean < high:
            return max(low, mean - 4 * std), min(high, mean + 4 * std)
        return low, high

    def compute_bounds(self, name: str) -> Range:
        """Return the range of `name` that contains its prior and every overlay."""
        columns = [chain.values[:, chain.names.index(name)] for chain in self.overlays.values() if name in chain.names]
        values = np.concatenate([self.ranges[name], *columns])
        return float(values.min()), float(values.max())

    def compute_points(self, rows: np.ndarray | Sequence[int], names: Sequence[str]) -> np.ndarray:
        """Return the values of the parameters `names` at which `rows` were simulated, (row, name)."""
        space, theta = self._space, self._poller.get_theta(rows)
        with np.errstate(invalid="ignore"):  # A derived value may be undefined for an imported row.
            values = space.append_derived(theta[:, [space.names.index(name) for name in space.inferred]])
        return values[:, self._get_column_indices(names)]

    def format_point(self, row: int) -> str:
        """Format the parameter values of `row`, or return "hidden" if the store is blind."""
        if self._poller.reader.is_blind:
            return "hidden"
        values = zip(self._space.names, self._poller.get_theta([row])[0], strict=True)
        return ", ".join(f"{name} = {value:.4g}" for name, value in values)

    def format_tooltip(self, row: int) -> str:
        """Describe `row` by its error message, or else by its parameter values."""
        return f"Row {row}: {self._poller.get_message(row) or self.format_point(row)}"

    def compute_error_map(self, index: int, pair: Pair) -> tuple[Density, np.ndarray]:
        """Return the density of round `index` in `pair`, and the members' scatter on its mesh, with a peak of 1.

        On the stored grid this is the acquisition's density. Otherwise it is the scatter of the members' marginals.
        """
        posterior = self._get_posterior(index)
        if (grid := self._transform_grid(posterior, pair)) is not None:
            return grid, posterior.arrays["grid_disagreement"][1]
        density, weights = self.get_density(index, pair), _get_stacking_weights(posterior)
        members = density.density[1:]
        scatter = np.sqrt(np.tensordot(weights, (members - np.tensordot(weights, members, 1)) ** 2, 1))
        return density, scatter / max(scatter.max(), 1e-300)

    def compute_overlay_densities(self, pair: Pair) -> dict[str, Density]:
        """Return the density in `pair` of each overlay that has both parameters, by title."""
        densities = {}
        for title, chain in self.overlays.items():
            if set(pair) <= set(chain.names):
                columns = chain.values[:, [chain.names.index(name) for name in list_dimensions(pair)]].T
                densities[title] = estimate_chain_density(columns, chain.weights)
        return densities

    def _get_column_indices(self, names: Sequence[str]) -> list[int]:
        return [self.names.index(name) for name in names]

    def _read_posterior(self, index: int) -> Posterior:
        return self._poller.reader.read_posterior(index, _DENSITY_ARRAYS)

    def _compute_density(self, index: int, pair: Pair) -> Density:
        posterior = self._get_posterior(index)
        if (grid := self._transform_grid(posterior, pair)) is not None:
            return grid
        samples, member = posterior.arrays["samples"][1], posterior.arrays["sample_member"][1]
        weights = np.vstack([np.ones(len(member)), member == np.arange(len(posterior.attrs["members"]))[:, None]])
        if posterior.attrs["method"] == "grid":
            # A grid yields any number of samples, so layer 0 uses a larger set than the stored one.
            extra_weights = np.zeros((len(weights), GRID_SAMPLE_COUNT))
            weights[0], extra_weights[0] = 0, 1
            samples = np.vstack([samples, posterior.sample(GRID_SAMPLE_COUNT)])
            weights = np.hstack([weights, extra_weights])
        names = list_dimensions(pair)
        columns = samples[:, self._get_column_indices(names)].T
        return estimate_density(columns, weights, [self.ranges[name] for name in names])

    def _transform_grid(self, posterior: Posterior, pair: Pair) -> Density | None:
        """Map the stored grid to the coordinates of `pair`. Returns None unless the map is one-to-one."""
        axes, edges = posterior.attrs["grid_axes"], posterior.arrays["grid_edges"][1]
        if posterior.attrs["method"] != "grid" or len(axes) != len(set(pair)):
            return None
        if not set(pair) <= {*self._space.inferred, *["s_8"] * self._space.has_s_8}:
            return None

        def transform_mesh(coordinates: Sequence[np.ndarray]) -> np.ndarray:
            columns = dict(zip(axes, np.meshgrid(*coordinates, indexing="ij"), strict=True))
            if "sigma_8" in self._space.inferred and "sigma_8" not in columns:
                columns["sigma_8"] = columns["s_8"] / compute_s_8(columns["omega_m"], 1.0)
            values = self._space.append_derived(np.stack([columns[name] for name in self._space.inferred], -1))
            return np.moveaxis(values[..., self._get_column_indices(pair)], -1, 0)

        members = posterior.arrays["grid_mass"][1]
        mass = np.concatenate([np.tensordot(_get_stacking_weights(posterior), members, 1)[None], members])
        corners, (x, y) = transform_mesh(list(edges)), transform_mesh([compute_mesh_nodes(line) for line in edges])
        if len(axes) == 1:
            return Density1D(x, mass / np.diff(corners[0]))
        diagonal, antidiagonal = corners[:, 1:, 1:] - corners[:, :-1, :-1], corners[:, 1:, :-1] - corners[:, :-1, 1:]
        area = abs(diagonal[0] * antidiagonal[1] - diagonal[1] * antidiagonal[0]) / 2
        return Density2D(x, y, mass / area, mass, self.ranges[pair[1]]) if area.all() else None


def _get_stacking_weights(posterior: Posterior) -> np.ndarray:
    return np.array([member["weight"] for member in posterior.attrs["members"]])
