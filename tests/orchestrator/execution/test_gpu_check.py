import pytest

import lensloop
from lensloop.orchestrator.campaign.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from tests.support import cases

EXPECTED_MESSAGE = r"learner.gpus = 1, but JAX has no working GPU.*lensloop\[cuda\]"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return cases.write_case(tmp_path, keys="[learner]\ngpus = 1")


def test_missing_gpu_is_rejected_before_store_is_created(config, tmp_path):
    with pytest.raises(lensloop.BAD_INPUT, match=EXPECTED_MESSAGE):
        lensloop.run(config, tmp_path / "run.zarr", workers=1)
    assert not (tmp_path / "run.zarr").exists()
    assert not cases.read_call_seeds(tmp_path)


def test_missing_gpu_is_rejected_on_resume_before_any_simulation(config, tmp_path):
    Campaign.create(str(tmp_path / "run.zarr"), load_config(config)).close()
    with pytest.raises(lensloop.BAD_INPUT, match=EXPECTED_MESSAGE):
        lensloop.resume(tmp_path / "run.zarr", workers=1)
    assert not cases.read_call_seeds(tmp_path)
