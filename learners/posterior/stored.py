"""The posterior of a stored round. Imports neither SciPy nor JAX."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.learners.errors import LearnerError
from lensloop.learners.numerics import cells
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.records import LabelledArray

if TYPE_CHECKING:
    import xarray
    from getdist import MCSamples

MAX_SAMPLES = 10**7
LATEX_LABELS = {
    "omega_m": r"\Omega_\mathrm{m}",
    "sigma_8": r"\sigma_8",
    "s_8": "S_8",
    "omega_b": r"\Omega_\mathrm{b}",
    "n_s": "n_s",
    "m_nu": r"m_\nu",
    "a_ia": r"A_\mathrm{IA}",
    "eta_ia": r"\eta_\mathrm{IA}",
    "b_source": r"b_\mathrm{source}",
}


def format_html_table(constraints: Mapping[str, Any]) -> str:
    """Format `constraints`, the `mean`, `std` and `quantiles` of each parameter by name, as a table for notebooks."""
    rows = [["Parameter", "Mean ± std", "68% interval", "95% interval"]]
    for name, moments in constraints.items():
        low_95, low_68, _, high_68, high_95 = (_format_value(value, moments["std"]) for value in moments["quantiles"])
        rows.append([name, _format_moments(moments), f"[{low_68}, {high_68}]", f"[{low_95}, {high_95}]"])
    header, *body = ([html.escape(cell) for cell in row] for row in rows)
    cells = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
    return f"<table><thead><tr><th>{'</th><th>'.join(header)}</th></tr></thead><tbody>{cells}</tbody></table>"


def _format_moments(moments: Mapping[str, Any]) -> str:
    return " ± ".join(_format_value(moments[key], moments["std"]) for key in ("mean", "std"))


def _format_value(value: float, std: float) -> str:
    """Round `value` to the second digit of `std`."""
    return f"{round(value, 1 - math.floor(math.log10(std))) if std > 0 else value:z.15g}"


@dataclass(frozen=True, repr=False)
class Posterior:
    """A round's posterior, computed from its stored `arrays` and `attrs`."""

    space: ParameterSpace
    arrays: Mapping[str, LabelledArray]
    attrs: Mapping[str, Any]

    def __repr__(self) -> str:
        moments = (f"{name} = {_format_moments(self.attrs['posterior'][name])}" for name in self.names)
        return f"<Posterior: {', '.join(moments)}>"

    def _repr_html_(self) -> str:
        return format_html_table({name: self.attrs["posterior"][name] for name in self.names})

    @property
    def names(self) -> tuple[str, ...]:
        """The inferred parameters, then the derived ones."""
        return self.space.reported

    @property
    def mean(self) -> dict[str, float]:
        """The posterior mean of each of `names`."""
        return {name: self.attrs["posterior"][name]["mean"] for name in self.names}

    @property
    def std(self) -> dict[str, float]:
        """The posterior standard deviation of each of `names`."""
        return {name: self.attrs["posterior"][name]["std"] for name in self.names}

    @property
    def labels(self) -> list[str]:
        """The LaTeX label of each of `names`, without dollar signs."""
        labels = LATEX_LABELS | self.space.latex
        return [labels.get(name, r"\mathrm{" + name.replace("_", r"\_") + "}") for name in self.names]

    def get_ranges(self, values: np.ndarray) -> list[tuple[float, float]]:
        """Return the prior's range of each of `names`. That of a derived one is an estimate, so it may be widened.

        Args:
            values: Samples that the ranges must contain, (sample, name).
        """
        low, high = np.array([self.space.ranges[name] for name in self.names]).T
        return list(zip(np.fmin(low, values.min(0)).tolist(), np.fmax(high, values.max(0)).tolist(), strict=True))

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """Return equally weighted draws, (count, name).

        Args:
            count: Number of draws, up to `MAX_SAMPLES`. A posterior from the sampler repeats draws beyond the stored
                number.
            seed: Seed of the draws.
        """
        if not 0 < count <= MAX_SAMPLES:
            raise LearnerError(f"the number of samples is {count}; expected a number between 1 and {MAX_SAMPLES}")
        rng = np.random.default_rng(seed)
        if self.attrs["method"] != "grid":
            stored = self.arrays["samples"][1]
            return stored[np.resize(rng.permutation(len(stored)), count)]
        coordinates = Coordinates(self.space)
        order = np.argsort(coordinates.grid_axes)
        edges = coordinates.from_axis_values(self.arrays["grid_edges"][1][order].T).T
        mass = np.tensordot([member["weight"] for member in self.attrs["members"]], self.arrays["grid_mass"][1], 1)
        indices = resample_systematic(mass.transpose(order).ravel(), count, rng)
        points = coordinates.jitter_points(
            cells.compute_cell_centres(edges)[indices], cells.compute_cell_widths(edges)[indices], rng
        )
        return self.space.append_derived(coordinates.to_parameters(points))

    def to_getdist(self, count: int = 40_000, seed: int = 0) -> MCSamples:
        """Return draws as GetDist samples, with the labels and the prior's ranges.

        Args:
            count: Number of draws, as in `sample`.
            seed: Seed of the draws.
        """
        from getdist import MCSamples

        values = self.sample(count, seed)
        return MCSamples(
            samples=values,
            names=[name if name in self.space.inferred else f"{name}*" for name in self.names],
            labels=self.labels,
            ranges=dict(zip(self.names, self.get_ranges(values), strict=True)),
            sampler="uncorrelated",
        )

    def to_arviz(self, count: int = 4000, seed: int = 0) -> xarray.DataTree:
        """Return draws as one chain in the group `posterior` of a tree that ArviZ accepts.

        Args:
            count: Number of draws, as in `sample`.
            seed: Seed of the draws.
        """
        import xarray

        columns = zip(self.names, self.sample(count, seed).T, strict=True)
        # `DataTree` interprets a slash in a name as a path separator.
        draws = {name.replace("/", "_"): (("chain", "draw"), column[None]) for name, column in columns}
        attrs = {"inference_library": "lensloop", "sample_dims": ["chain", "draw"]}
        group = xarray.Dataset(draws, {"chain": [0], "draw": np.arange(count)}, attrs)
        return xarray.DataTree.from_dict({"posterior": group})
