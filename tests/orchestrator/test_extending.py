"""The extension points of docs/extending.md, from outside the package, in one run with the real learner."""

import tomllib

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.config_loading import load_config
from tests.support import cases, doc_examples


@pytest.fixture
def tables(tmp_path, monkeypatch):
    summary, *extensions = doc_examples.read_code_blocks("extending.md", "python")
    (tmp_path / "moments.py").write_text(summary)
    (tmp_path / "my_parts.py").write_text("\n".join(extensions))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tables = tomllib.loads((cases.ROOT / "configs" / "demo.toml").read_text())
    tables["survey"]["pixels"], tables["budget"]["simulations"] = 48, 40
    return tables | tomllib.loads(doc_examples.read_code_blocks("extending.md", "toml")[0])


def test_run_uses_all_four_extension_points(tables, tmp_path):
    run = lensloop.run(tables, "run.zarr", workers=1)
    attrs = run.round().attrs
    assert "my_parts:principal_components" in attrs["compressor_scores"]
    assert [member["kind"] for member in attrs["members"]] == tables["learner"]["members"]
    assert run.store.attrs("configs/0")["feature_names"][-1] == "moment3/1"
    assert abs(run.posterior.mean["s_8"] - 0.8) < 3 * run.posterior.std["s_8"] < 0.4
    acquired = run.simulations.theta.values[run.simulations["round"].values > 0]
    assert np.std(acquired[:, 1] * np.sqrt(acquired[:, 0] / 0.3)) < 0.6 / 12**0.5

    cases.replace_text(tmp_path / "moments.py", "10.0", "12.0")
    with pytest.raises(lensloop.BAD_INPUT, match=r"the file moments\.py changed"):
        lensloop.resume("run.zarr", simulations=48)


def test_unimportable_extension_is_refused_before_simulating(tables):
    tables["acquisition"]["rule"] = "my_parts:wildest"
    with pytest.raises(lensloop.BAD_INPUT, match="'my_parts:wildest' cannot be imported"):
        lensloop.run(tables, "run.zarr", workers=1)
    assert not lensloop.open("run.zarr").store.manifest.rows


def test_failing_user_summary_is_bad_input(tables, tmp_path):
    cases.replace_text(tmp_path / "moments.py", "survey.footprint", "survey.foot")
    with pytest.raises(lensloop.BAD_INPUT, match=r"your summary failed: .*'foot'"):
        load_config(tables)
