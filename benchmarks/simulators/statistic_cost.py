"""CPU time of each statistic on one noisy map, against the time that the same call spends in ducc0's transforms."""

import time

import ducc0
import numpy as np

from lensloop.simulators.kaiser_squires import KaiserSquires
from lensloop.simulators.settings import SummarySettings, SurveySettings
from lensloop.simulators.summaries.pipeline import SummaryPipeline
from lensloop.simulators.survey import read_survey

STATISTICS = ("cdf", "moments", "wavelet_peaks", "l1_norm", "scattering")
SURVEYS = {
    "128², 5 bins": ({"pixels": 128, "pixel_arcmin": 600 / 128}, 5, 15),
    "256², 5 bins": ({"pixels": 256, "pixel_arcmin": 600 / 256}, 5, 7),
    "1024², 5 bins": ({"pixels": 1024, "pixel_arcmin": 600 / 256}, 5, 1),
    "nside 256, 5,000 deg², 4 bins": ({"nside": 256, "area_deg2": 5000}, 4, 3),
}
transform_seconds = []


def wrap_with_timer(function):
    def timed(*args, **kwargs):
        start = time.process_time()
        result = function(*args, **kwargs)
        transform_seconds.append(time.process_time() - start)
        return result

    return timed


def measure_seconds(function, argument, repeat_count):
    """Return the median CPU seconds of a call, and of the transforms inside it."""
    samples = []
    for _ in range(repeat_count):
        transform_seconds.clear()
        start = time.process_time()
        function(argument)
        samples.append((time.process_time() - start, sum(transform_seconds)))
    return np.median(samples, axis=0)


def main():
    for module, names in ((ducc0.fft, ("r2c", "c2r")), (ducc0.sht, ("synthesis", "adjoint_synthesis"))):
        for name in names:
            setattr(module, name, wrap_with_timer(getattr(module, name)))
    for label, (grid, bin_count, repeat_count) in SURVEYS.items():
        smail = [{"z0": 0.3 + 0.15 * index} for index in range(bin_count)]
        survey = read_survey(SurveySettings(galaxies_per_arcmin2=5, shape_noise=0.26, smail=smail, **grid), ".")
        shear = np.random.default_rng(0).normal(size=(bin_count, 2, *survey.shape)) * survey.noise[:, None]
        modes = KaiserSquires(survey, "inverse_variance")(shear)
        for name in STATISTICS:
            summary = SummaryPipeline(survey, SummarySettings(use=name)).by_name[name]
            if label == next(iter(SURVEYS)) or survey.nside:
                summary(modes)  # Loads the kernels, and on the sphere computes the shared E modes.
            total, transforms = measure_seconds(summary, modes, repeat_count)
            print(
                f"{label:30} {name:14} {len(summary.names):4} features {1e3 * total:8.1f} ms, "
                f"{total / transforms:.2f} times its transforms",
                flush=True,
            )


if __name__ == "__main__":
    main()
