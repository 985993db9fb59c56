"""Draw the figure of `lensloop inspect`."""

import itertools

import ducc0
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lensloop.orchestrator.inspection.fiducial import FiducialComparison, VectorComparison
from lensloop.orchestrator.plotting.chart import PALETTE
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.registry import is_network_summary
from lensloop.simulators.survey import Survey

PRIMARY, FOREGROUND = PALETTE["primary"][0], PALETTE["foreground"][0]
_SKY_IMAGE_HEIGHT = 720


def draw_inspection(survey: Survey, comparison: FiducialComparison) -> Figure:
    """Draw the maps and n(z) of `survey`, and the observed and simulated summaries of `comparison`."""
    figure = Figure((12, 7.2), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.15, 1))[:, 0]
    footprint = survey.footprint.any(axis=0)
    panels: list[tuple[str, np.ndarray, str, float | None]] = [
        ("Galaxies per arcmin²", survey.counts.sum(axis=0) / survey.pixel_arcmin**2, "viridis", None)
    ]
    if comparison.shear is not None:
        smoothing = survey.pixel_arcmin * max(1.5, np.sqrt(footprint.sum()) / 60)
        e, b = (m.mean(axis=0) for m in mass_maps(survey, comparison.shear, smoothing, "inverse_variance"))
        colour_limit = 3.5 * e[footprint].std()
        panels += [
            (f"{name} map, smoothed by {smoothing:.2g}′", m, "RdBu_r", colour_limit) for name, m in (("E", e), ("B", b))
        ]
    for axes, (title, values, colour_map, limit) in zip(
        top.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        image, extent, labels = _project_map(survey, np.where(footprint, values, np.nan))
        artist = axes.imshow(image, colour_map, origin="lower", extent=extent, vmin=-limit if limit else 0, vmax=limit)
        axes.set(title=title, xlabel=labels[0], ylabel=labels[1], facecolor="0.85")
        axes.invert_xaxis()  # East is to the left, as on the sky.
        top.colorbar(artist, ax=axes, shrink=0.7)

    charts = list(_split_by_kind(comparison.summaries)) if comparison.summaries else []
    charts += [("B-mode power", comparison.b_modes)] if comparison.b_modes else []
    redshift_axes, *summary_axes = bottom.subplots(1, 1 + len(charts), squeeze=False)[0]
    cumulative = np.cumsum(survey.n_of_z.sum(axis=0) * np.gradient(survey.z))
    redshift_axes.plot(survey.z, survey.n_of_z.T)
    redshift_axes.set(
        title="n(z)",
        xlabel="z",
        xlim=(0, survey.z[np.searchsorted(cumulative, 0.995 * cumulative[-1])]),
        ylim=(0, None),
    )
    for axes, (title, vectors) in zip(summary_axes, charts, strict=True):
        _plot_comparison(axes, title, vectors)
    if summary_axes:
        summary_axes[0].legend(frameon=False)
    return figure


def _project_map(
    survey: Survey, values: np.ndarray
) -> tuple[np.ndarray, tuple[float, float, float, float], tuple[str, str]]:
    """Convert `values`, NaN where masked, to an image. Returns it with its extent in degrees and its axis labels."""
    if not survey.nside:
        height, width = np.multiply(survey.shape, survey.pixel_arcmin / 120)
        return values, (-width, width, -height, height), ("x (deg)", "y (deg)")
    base = ducc0.healpix.Healpix_Base(survey.nside, "RING")
    colatitude, longitude = np.degrees(base.pix2ang(np.flatnonzero(np.isfinite(values)))).T
    # The branch cut in RA is at the footprint's widest gap.
    longitudes = np.unique(longitude.astype(int))
    gaps = np.diff(longitudes, append=longitudes[0] + 360)
    east = longitudes[gaps.argmax()] + 1
    west, south, north = east - 361 + gaps.max(), 90 - colatitude.max(), 90 - colatitude.min()
    south, north = max(south - survey.pixel_arcmin / 60, -90), min(north + survey.pixel_arcmin / 60, 90)
    ra, dec = np.meshgrid(np.linspace(west, east, 2 * _SKY_IMAGE_HEIGHT), np.linspace(south, north, _SKY_IMAGE_HEIGHT))
    pixels = base.ang2pix(np.radians(np.stack([90 - dec, ra % 360], axis=-1)))
    return values[pixels], (west, east, south, north), ("RA (deg)", "DEC (deg)")


def _split_by_kind(vectors: VectorComparison) -> list[tuple[str, VectorComparison]]:
    groups = []
    for kind, group in itertools.groupby(enumerate(vectors.names), lambda item: item[1].partition("/")[0]):
        columns, names = map(list, zip(*group, strict=True))
        if not is_network_summary(kind):
            groups.append(
                (
                    kind.capitalize(),
                    VectorComparison(tuple(names), vectors.observed[columns], vectors.simulated[:, columns]),
                )
            )
    return groups


def _plot_comparison(axes: Axes, title: str, vectors: VectorComparison) -> None:
    mean, std = vectors.simulated.mean(0), vectors.simulated.std(0)
    x: np.ndarray = np.arange(len(mean))
    # A single spectrum is plotted against ℓ, and any other summary against its feature index.
    if is_spectrum := all(name.startswith("power/0-0/") for name in vectors.names):
        x = np.array([float(name.rpartition("=")[2]) for name in vectors.names])
        axes.set(xscale="log", xlabel="ℓ")
        axes.tick_params("x", which="minor", labelbottom=False)
    else:
        axes.set(xlabel="Feature")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.fill_between(x, mean - std, mean + std, color=PRIMARY, alpha=0.3, linewidth=0, label="Fiducial, 1σ")
    axes.plot(x, vectors.observed, "o", color=FOREGROUND, markersize=4, label="Observed")
    axes.set(title=title, yscale="log" if is_spectrum else "linear")
