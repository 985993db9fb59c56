"""The survey: its geometry, galaxy counts, masks, n(z) and shape noise."""

from lensloop.simulators.survey.geometry import ARCMIN, Survey
from lensloop.simulators.survey.maps import check_shear, read_shear
from lensloop.simulators.survey.reader import read_survey, read_survey_mask

__all__ = ["ARCMIN", "Survey", "check_shear", "read_shear", "read_survey", "read_survey_mask"]
