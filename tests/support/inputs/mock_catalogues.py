"""Small synthetic shear catalogues: noisy galaxies behind Gaussian haloes, whose tangential shear is analytic."""

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from lensloop.simulators.observation.catalogues.gridding import grid_catalogue
from lensloop.simulators.observation.settings import CatalogueSettings
from lensloop.simulators.settings import SurveySettings

SMAIL = {"z0": 0.8}


def compute_halo_shear(ra, dec, halo_position, sigma_deg, peak_convergence):
    """Return e1 + i e2 along +RA and +DEC at `ra` and `dec`, for a Gaussian halo. Angles are in degrees."""
    galaxies, centre = SkyCoord(ra, dec, unit="deg"), SkyCoord(*halo_position, unit="deg")
    x = (galaxies.separation(centre).deg / sigma_deg) ** 2 / 2
    angle_from_east = np.pi / 2 - galaxies.position_angle(centre).rad
    return -peak_convergence * (-np.expm1(-x) / x - np.exp(-x)) * np.exp(2j * angle_from_east)


def make_catalogue(row_count=4000, centre=(0.0, -30.0), width=1.0, halo_count=0, noise=0.25, seed=0):
    """Return a table of galaxies in a square of `width` degrees, by default across RA = 0."""
    rng = np.random.default_rng(seed)

    def sample_positions(count):
        x, y = width * (rng.random((2, count)) - 0.5)
        return (centre[0] + x / np.cos(np.radians(centre[1]))) % 360, centre[1] + y

    ra, dec = sample_positions(row_count)
    ellipticity = noise * (rng.standard_normal(row_count) + 1j * rng.standard_normal(row_count))
    haloes = zip(*sample_positions(halo_count), strict=True)
    ellipticity += sum(compute_halo_shear(ra, dec, halo, width / 40, 0.7) for halo in haloes)
    weight = rng.uniform(0.2, 2, row_count)
    return Table({"RA": ra, "DEC": dec, "E1": ellipticity.real, "E2": ellipticity.imag, "WEIGHT": weight})


def replace_columns(table, **columns):
    """Return a copy of `table` with `columns` added or replaced. None removes a column."""
    return Table({name: values for name, values in ({**table.columns} | columns).items() if values is not None})


def grid_table(directory, table=None, survey=None, bin_count=1, **observation):
    """Save `table`, if it is given, as galaxies.fits in `directory`, and grid the catalogue."""
    if table is not None:
        table.write(directory / "galaxies.fits", overwrite=True)
    settings = SurveySettings(smail=[SMAIL] * bin_count, **({"pixel_arcmin": 5} if survey is None else survey))
    return grid_catalogue(settings, CatalogueSettings(**{"catalogue": "galaxies.fits"} | observation), directory)


def assert_same_maps(actual, expected, atol=1e-6):
    """Assert that two gridded catalogues have the same counts, shear and noise moments."""
    np.testing.assert_allclose(actual.survey.counts, expected.survey.counts, rtol=atol)
    np.testing.assert_allclose(actual.shear, expected.shear, atol=atol)
    np.testing.assert_allclose(actual.survey.rotation, expected.survey.rotation, atol=atol)
