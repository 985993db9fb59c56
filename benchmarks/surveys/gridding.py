"""Time the gridding of a synthetic FITS catalogue onto the sphere, against a baseline of Astropy and healpy.

Each runs in its own process. Times are CPU seconds, from the file to the maps, after the libraries have loaded.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from astropy.io import fits

COLUMN_NAMES, COLUMN_FORMATS = ("RA", "DEC", "E1", "E2", "WEIGHT"), "DDEEE"


def write_catalogue(path, row_count, order):
    """Write `row_count` galaxies over 5,000 deg² to `path`. `order` is "tiles", as surveys publish, or "random"."""
    header = fits.BinTableHDU.from_columns(list(map(fits.Column, COLUMN_NAMES, COLUMN_FORMATS, strict=True))).header
    header["NAXIS2"] = row_count
    rng, tiles = np.random.default_rng(0), 10_000
    with path.open("wb") as file:
        file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode())
        for start in range(0, row_count, 10**6):
            index = np.arange(start, min(start + 10**6, row_count))
            tile = index * tiles // row_count if order == "tiles" else rng.integers(tiles, size=len(index))
            x, y = (np.array(np.divmod(tile, 100)) + rng.random((2, len(index)))) / 100
            columns = [(120 * x - 50) % 360, np.degrees(np.arcsin(0.73 * y - 0.85))]
            columns += [*0.27 * rng.standard_normal((2, len(index)), "f"), rng.uniform(0.5, 1.5, len(index))]
            file.write(np.rec.fromarrays(columns, formats=">f8,>f8,>f4,>f4,>f4").tobytes())
        file.write(bytes(-file.tell() % 2880))


def grid_with_healpy(path, nside):
    import healpy

    data = fits.getdata(path)
    pixels, weight = healpy.ang2pix(nside, data["RA"], data["DEC"], lonlat=True), data["WEIGHT"]
    e1, e2 = weight * data["E1"], weight * data["E2"]
    total, *sums = (np.bincount(pixels, values, 12 * nside**2) for values in (weight, e1, e2))
    return np.divide(sums, total, out=np.zeros((2, len(total))), where=total > 0)


def grid_with_lensloop(path, nside):
    from lensloop.simulators.observation.catalogues.gridding import grid_catalogue
    from lensloop.simulators.observation.settings import CatalogueSettings
    from lensloop.simulators.settings import SurveySettings

    survey = SurveySettings(nside=nside, smail={"z0": 0.5})
    return grid_catalogue(survey, CatalogueSettings(catalogue=str(path)), ".").shear[0]


def measure_gridding(function, warmup_path, path, nside):
    start = time.process_time()
    function(warmup_path, 16)
    loaded = time.process_time()
    shear = function(path, nside)
    seconds, peak_mb = time.process_time() - loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, loaded - start, peak_mb, shear[:, ::101].copy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e7)
    parser.add_argument("--nside", type=int, default=512)
    parser.add_argument("--order", choices=("tiles", "random"), default="tiles")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="skip the baseline, which needs far more memory")
    args = parser.parse_args()
    results = {
        function: [] for function in ((grid_with_lensloop,) if args.alone else (grid_with_lensloop, grid_with_healpy))
    }
    with tempfile.TemporaryDirectory() as directory, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        warmup_path, path = Path(directory, "warmup.fits"), Path(directory, "catalogue.fits")
        write_catalogue(warmup_path, 1000, args.order)
        write_catalogue(path, int(args.rows), args.order)
        for _ in range(args.repeats):
            for function, measurements in results.items():
                measurements.append(pool.apply(measure_gridding, (function, warmup_path, path, args.nside)))
    for function, measurements in results.items():
        seconds, import_seconds, peak_mb = np.median([measurement[:3] for measurement in measurements], axis=0)
        print(f"{function.__name__}: {seconds:.2f} s, after {import_seconds:.2f} s of imports; peak {peak_mb:.0f} MB")
        np.testing.assert_allclose(measurements[0][3], results[grid_with_lensloop][0][3], atol=1e-6)


if __name__ == "__main__":
    main()
