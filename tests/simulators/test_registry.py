import os
import subprocess
import sys

import pydantic
import pytest

from lensloop.simulators.registry import MODELS, SUMMARIES
from lensloop.simulators.settings import ModelSettings, SummarySettings

SUMMARY_MODULE = """
import numpy as np
from pydantic import BaseModel, PositiveInt


class MomentSettings(BaseModel, extra="forbid", frozen=True):
    order: PositiveInt = 2


class Moment:
    weighting = "uniform"

    def __init__(self, survey, settings):
        self.names, self.ell_max, self.order = (f"moment/{settings.order}",), np.full(1, 20.0), settings.order

    def __call__(self, modes):
        return np.mean(modes.to_maps(modes.e).reshape(1, -1) ** self.order, axis=1)
"""
MODEL_MODULE = """
import numpy as np
from pydantic import BaseModel

from lensloop.simulators.models.shell_model import ShellModel
from lensloop.simulators.models.shells.matter import MatterShells
from lensloop.simulators.models.shells.windows import Shells


class WhiteSettings(BaseModel, extra="forbid", frozen=True):
    rms: float = 1.0


class WhiteModel(ShellModel):
    def sample_shells(self, line_of_sight, rng):
        rms, shells = self.settings.get_model_table().rms, Shells(line_of_sight, self.settings.shells)
        maps = (rms * rng.standard_normal(self.rings.pixel_count, np.float32) for _ in shells.radii)
        return MatterShells(shells, self.rings, enumerate(maps))
"""
SCRIPT = """
import sys

from lensloop.simulators.registry import MODELS, SUMMARIES, ModelEntry, SummaryEntry

SUMMARIES["moment"] = SummaryEntry(factory="moment:Moment", settings_class="MomentSettings")
MODELS["white"] = ModelEntry(factory="white:WhiteModel", settings_class="WhiteSettings", version=3)

from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings

ModelSettings(model="white"), SummarySettings(use="moment")
assert "numpy" not in sys.modules

import pydantic
import pytest

from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.survey import read_survey
from lensloop.simulators.versions import list_model_versions

assert list_model_versions()["white model"] == "3"
assert SummarySettings().get_table("moment").order == 2
with pytest.raises(pydantic.ValidationError, match="moment.order"):
    SummarySettings(use="moment", moment={"order": -1})
with pytest.raises(pydantic.ValidationError, match='white needs model = "white"'):
    ModelSettings(white={"rms": 2})

summaries = SummarySettings(use="moment", moment={"order": 4})
assert SummarySettings.model_validate_json(summaries.model_dump_json()) == summaries
for grid in ({"nside": 16}, {"pixels": 32, "pixel_arcmin": 60}):
    survey = read_survey(SurveySettings(galaxies_per_arcmin2=1, shape_noise=1e-6, smail={"z0": 0.5}, **grid), ".")
    means = []
    for rms in (10, 20):
        model = ModelSettings(model="white", shells=4, realisations=2, white={"rms": rms})
        simulator = LensingSimulator(survey, model, summaries)
        rows = simulator({"omega_m": 0.3, "sigma_8": 0.8}, 0)
        assert rows.shape == (2, 1) and simulator.feature_names == ("moment/4",)
        means.append(rows.mean())
    assert means[1] / means[0] == pytest.approx(2**4, rel=0.1), means
"""


def test_new_summary_and_model_need_one_module_and_one_registry_entry(tmp_path):
    """The schemas are built from the registries on import, so this needs a new process."""
    (tmp_path / "moment.py").write_text(SUMMARY_MODULE)
    (tmp_path / "white.py").write_text(MODEL_MODULE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_unregistered_names_are_rejected_with_registered_names():
    with pytest.raises(pydantic.ValidationError, match=".*".join(SUMMARIES)):
        SummarySettings(use="moment")
    with pytest.raises(pydantic.ValidationError, match=".*".join(MODELS)):
        ModelSettings(model="white")


def test_model_specific_key_is_rejected_for_other_models():
    assert ModelSettings(model="lognormal", shift_scale=2).shift_scale == 2
    with pytest.raises(pydantic.ValidationError, match='shift_scale needs model = "lognormal", but model = "gaussian"'):
        ModelSettings(model="gaussian", shift_scale=2)


def test_preview_settings_replace_only_expensive_model():
    nbody = ModelSettings(model="nbody", shells=8, nbody={"particles": 32})
    assert nbody.make_preview_settings() == ModelSettings(model="lognormal", shells=8)
    lognormal = ModelSettings(shift_scale=2)
    assert lognormal.make_preview_settings() == lognormal


def test_uses_network_follows_registry_entry():
    assert SummarySettings(use=["power", "cnn"]).uses_network
    assert not SummarySettings(use=["power", "cnn.py:cnn"]).uses_network
