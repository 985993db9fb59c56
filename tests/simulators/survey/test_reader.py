import numpy as np
import pydantic
import pytest
from astropy.io import fits
from scipy.special import gamma

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.settings import ModelSettings, ShearSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import Survey, read_shear, read_survey

FILE_SETTINGS = {"counts": "counts.npy", "pixel_arcmin": 4.0, "shape_noise": 0.3, "redshifts": "nz.txt"}
MOCK_SETTINGS = {
    "pixels": [16, 24],
    "galaxies_per_arcmin2": 2,
    "pixel_arcmin": 3,
    "shape_noise": 0.3,
    "smail": {"z0": 0.5},
}
COUNTS = np.where(np.arange(12) < 2, 0, np.full((10, 12), 9))
SHEAR = np.random.default_rng(0).normal(0, 0.1, (2, 2, 10, 12))


@pytest.fixture
def directory(tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS)
    (tmp_path / "nz.txt").write_text("0 0\n0.5 3\n1 0\n")
    (tmp_path / "two.txt").write_text("0 0 0\n0.5 3 1\n1 0 2\n")
    fits.writeto(tmp_path / "g1.fits", np.where(COUNTS, SHEAR[0, 0], np.nan))
    np.save(tmp_path / "g2.npy", SHEAR[0, 1])
    return tmp_path


def read_test_survey(directory, **overrides):
    return read_survey(SurveySettings(**FILE_SETTINGS | overrides), directory)


def test_survey_round_trips_through_arrays(directory):
    survey = read_test_survey(directory)
    assert survey.n_of_z.tolist() == [[0, 2, 0]]
    np.testing.assert_allclose(survey.noise[0, 0, :3], [0, 0, 0.1])
    arrays = survey.to_arrays()
    restored = Survey.from_arrays({name: values for name, (_, values) in arrays.items()}).to_arrays()
    for name, (dims, values) in arrays.items():
        assert len(dims) == values.ndim
        np.testing.assert_array_equal(restored[name][1], values, strict=True)


def test_mock_survey_needs_no_file():
    survey = read_survey(SurveySettings(**MOCK_SETTINGS | {"smail": [{"z0": 0.5}, {"z0": 0.2}]}), ".")
    np.testing.assert_array_equal(survey.counts, np.full((2, 16, 24), 18))
    mean_z = np.trapezoid(survey.z * survey.n_of_z, survey.z)
    np.testing.assert_allclose(mean_z, np.array([0.5, 0.2]) * gamma(4 / 1.5) / gamma(3 / 1.5), rtol=1e-3)


def test_per_bin_redshift_files_match_combined_file(directory):
    (directory / "second.csv").write_text("n,Z\n2,1\n1,0.5\n0,0\n")
    count_files = ["counts.npy"] * 2
    from_two_files = read_test_survey(directory, counts=count_files, redshifts=["nz.txt", "second.csv"])
    np.testing.assert_array_equal(
        from_two_files.n_of_z, read_test_survey(directory, counts=count_files, redshifts="two.txt").n_of_z
    )


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("0.1\n0.2\n", "one column of n"),
        ("0 1\n0 2\n", "repeated"),
        ("0 0\n1 0\n", "zero"),
        ("0 1\n1 nan\n", "row 2"),
        ("0 1\n1100 1\n", "limit is 20"),
        ("0 1 5\n1 2 7\n2 3 4\n3 4 1\n", "second column of redshifts"),
    ],
)
def test_invalid_redshifts_error_names_key_and_cause(directory, text, message_pattern):
    (directory / "nz.txt").write_text(text)
    with pytest.raises(SimulatorError, match=rf"survey\.redshifts: .*nz\.txt.*{message_pattern}"):
        read_test_survey(directory)


@pytest.mark.parametrize(
    ("counts", "message_pattern"),
    [
        (np.ones(768), "flat patch"),
        (-COUNTS, "negative"),
        (0 * COUNTS, "no galaxies"),
        (COUNTS * 1j, "real numbers"),
        ([COUNTS, COUNTS], "1 n"),
    ],
)
def test_invalid_counts_error_names_key_and_cause(directory, counts, message_pattern):
    np.save(directory / "counts.npy", counts)
    with pytest.raises(SimulatorError, match=rf"survey\.counts: .*counts\.npy.*{message_pattern}"):
        read_test_survey(directory)


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"counts": "gone.npy"}, "gone.npy does not exist"),
        ({"counts": "nz.txt"}, "neither .npy nor .fits"),
        ({"pixel_arcmin": None}, "pixel_arcmin is missing"),
        ({"shape_noise": [0.2, 0.3]}, "2 values for 1 bin"),
        ({"counts": None, "pixels": 100_000, "galaxies_per_arcmin2": 1}, "over the limit"),
    ],
)
def test_invalid_survey_key_error_names_cause(directory, overrides, message_pattern):
    with pytest.raises(SimulatorError, match=message_pattern):
        read_test_survey(directory, **overrides)


@pytest.mark.parametrize("name", ["g1.fits", "g2.npy"])
@pytest.mark.parametrize("kept_fraction", [0, 0.6])
def test_truncated_map_error_names_file(directory, name, kept_fraction):
    content = (directory / name).read_bytes()
    (directory / name).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(SimulatorError, match=f"{name} cannot be read"):
        read_shear(ShearSettings(shear=["g1.fits", "g2.npy"]), read_test_survey(directory), directory)


def test_shear_is_masked_and_flipped(directory):
    shear = read_shear(ShearSettings(shear=["g1.fits", "g2.npy"], flip_e2=True), read_test_survey(directory), directory)
    np.testing.assert_array_equal(shear, [[SHEAR[0, 0] * (COUNTS > 0), -SHEAR[0, 1] * (COUNTS > 0)]])


def test_tomographic_shear_is_read_from_cubes_or_pairs(directory):
    survey = read_test_survey(directory, counts=["counts.npy"] * 2, redshifts="two.txt")
    for name, values in {"a": SHEAR[:, 0], "b": SHEAR[:, 1], "c": SHEAR[1, 0], "d": SHEAR[1, 1]}.items():
        np.save(directory / f"{name}.npy", values)
    for files in (["a.npy", "b.npy"], [["g1.fits", "g2.npy"], ["c.npy", "d.npy"]]):
        np.testing.assert_array_equal(read_shear(ShearSettings(shear=files), survey, directory), SHEAR * (COUNTS > 0))


@pytest.mark.parametrize(
    ("values", "message_pattern"),
    [
        (SHEAR[0, 1].T, r"shape \(12, 10\), but the survey has \(10, 12\)"),
        (SHEAR[:, 1], "survey has 1 bin"),
        (np.where(np.eye(10, 12), np.nan, 0), "8 value.*NaN at row 2, column 2"),
        (np.where(np.eye(10, 12), -99, 0), "-99 at row 2"),
        (SHEAR[0, 0], "same values"),
    ],
)
def test_invalid_shear_error_names_key_and_cause(directory, values, message_pattern):
    np.save(directory / "g2.npy", values)
    with pytest.raises(SimulatorError, match=rf"observation\.shear: .*g2\.npy.*{message_pattern}"):
        read_shear(ShearSettings(shear=["g1.fits", "g2.npy"]), read_test_survey(directory), directory)


@pytest.mark.parametrize(
    ("settings_class", "values", "message_pattern"),
    [
        (SurveySettings, FILE_SETTINGS | {"pixels": 16}, "either counts"),
        (SurveySettings, MOCK_SETTINGS | {"redshifts": "nz.txt"}, "either redshifts"),
        (SurveySettings, MOCK_SETTINGS | {"shape_noise": 27}, "above 1"),
        (ModelSettings, {"realisations": 4, "patches": 8}, "more than realisations"),
        (SummarySettings, {"use": ["power", "power"]}, "twice"),
        (SummarySettings, {"power": {"edges": [200, 100]}}, "must increase"),
        (ShearSettings, {"shear": ["a", "b", "c", "d"]}, "pair for each"),
    ],
)
def test_inconsistent_settings_are_rejected(settings_class, values, message_pattern):
    with pytest.raises(pydantic.ValidationError, match=message_pattern):
        settings_class(**values)


def test_settings_round_trip_through_json():
    summaries = SummarySettings(use="peaks", power={"cuts": {"0-0": [1, 2]}})
    for settings in (
        SurveySettings(**MOCK_SETTINGS),
        SurveySettings(**FILE_SETTINGS),
        ShearSettings(shear=["a", "b"]),
        summaries,
    ):
        assert type(settings).model_validate_json(settings.model_dump_json()) == settings


def test_shear_listed_for_two_bins_is_rejected(directory):
    survey = read_test_survey(directory, counts=["counts.npy"] * 2, redshifts="two.txt")
    with pytest.raises(SimulatorError, match="same values"):
        read_shear(ShearSettings(shear=[["g1.fits", "g2.npy"]] * 2), survey, directory)
