"""With this directory on PYTHONPATH, every process of a run uses `stub_rounds` in place of the learner."""

import importlib.util
import sys
from pathlib import Path


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("lensloop.learners.round", "lensloop.learners.priors.design"):
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("stub_rounds.py"))
        if name == "lensloop.learners.numerics.devices":
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("stub_devices.py"))
        return None


sys.meta_path.insert(0, Finder)
