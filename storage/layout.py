"""The store's format: names, types, chunk sizes and the manifest. docs/store.md describes it."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, Self

import numpy as np

FORMAT = 2

MANIFEST = "zarr.json"
SIMULATIONS = "simulations"
SUMMARY = f"{SIMULATIONS}/summary"
FAST = f"{SIMULATIONS}/fast"
"""The fast parameters' values for each vector of `summary`. Only a store with fast parameters has it."""
DRIVER = "driver"
"""An empty array. Zarr never lists an array's directory, so it can hold files that are not Zarr's."""
LEASE = f"{DRIVER}/lease.json"
HEARTBEAT = f"{DRIVER}/heartbeat.json"
COPIES = f"{DRIVER}/copies"
ANALYSES, REFITS, VALIDATIONS = ATTACHMENT_GROUPS = ("analyses", "refits", "validations")
"""The groups of `storage.attachments`. Each appears with its first record."""
ARRAY_NAMES = "lensloop_arrays"
"""The attribute in which a record lists its arrays, so that a missing one is detected."""
CHECKSUM = "lensloop_crc32"
"""The attribute that holds the checksum of a group's other attributes."""
_DEPENDENCIES = "lensloop_dependencies"

COLUMN_ROWS = 2048

type Labelled = tuple[tuple[str, ...], np.ndarray]
"""Dimension names and values, as xarray takes them."""


class Status(IntEnum):
    """The values of the array `status`."""

    PENDING = 0
    DONE = 1
    FAILED = 2


class Origin(IntEnum):
    """The values of the array `origin`."""

    RUN = 0
    """Proposed and simulated by this run."""
    BY_HAND = 1
    """Proposed by this run, and its result imported."""
    IMPORTED = 2


COLUMNS: dict[str, tuple[Any, Any]] = {
    "theta": (np.float64, np.nan),
    "seed": (np.int64, -1),
    "round": (np.int32, -1),
    "fidelity": (np.int8, 0),
    "origin": (np.int8, 0),
    "realisations": (np.int32, 0),
    "attempts": (np.int16, 0),
    "started": (np.float64, np.nan),
    "finished": (np.float64, np.nan),
    "worker": (str, ""),
    "message": (str, ""),
    "output": (str, ""),
    "digest": (np.int64, 0),
    "status": (np.int8, 0),
}
"""The type and the fill value of each array of `simulations` that has no dimension `realisation`."""


@dataclass(frozen=True)
class Manifest:
    """The root group's attribute `lensloop`. It is written last, and so commits what it counts."""

    parameters: list[str]
    """The columns of `theta`."""
    created: float
    format: int = FORMAT
    fast_parameters: list[str] = field(default_factory=list)
    """The columns of `fast`."""
    capacity: int = 0
    """The length of the dimension `simulation`."""
    rows: int = 0
    """Rows that have a point. The rest are reserved for later batches."""
    features: int = 0
    """The length of a data vector; 0 until the first successful result."""
    table_columns: list[str] = field(default_factory=list)
    """The feature names of the first imported table, to which later tables are aligned."""
    configs: int = 0
    rounds: list[dict[str, Any]] = field(default_factory=list)
    imports: list[dict[str, Any]] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    """Rows whose results wait in `held/`, because their length is not the observation's."""
    schedule: dict[str, Any] | None = None
    finished: str | None = None
    """Why the run ended, once its final fit is stored."""
    unblinded: list[dict[str, Any]] = field(default_factory=list)
    """The time, user and observation of each unblinding."""
    dependencies: dict[str, dict[str, str]] = field(default_factory=dict)
    """The digests of the files that a user's simulator has read or executed, by stage and file name."""

    @property
    def column_names(self) -> list[str]:
        """The arrays of `COLUMNS` that a store of this format has."""
        return [name for name in COLUMNS if name != "digest" or self.format > 1]

    @property
    def tiled_paths(self) -> list[str]:
        """The arrays that have the dimension `realisation`."""
        return [SUMMARY, FAST] if self.fast_parameters else [SUMMARY]

    @property
    def coordinates(self) -> dict[str, list[str]]:
        """The labels of each dimension of `simulations` that has some."""
        labels = {"parameter": self.parameters, "fast_parameter": self.fast_parameters}
        return {dimension: names for dimension, names in labels.items() if names}

    @property
    def is_cheap(self) -> np.ndarray:
        """For each row that has a point, whether its `fidelity` is 1."""
        is_cheap = np.zeros(self.rows, bool)
        for entry in self.rounds:
            is_cheap[entry["start"] : entry["start"] + entry["cheap"]] = True
        return is_cheap

    def encode(self) -> bytes:
        """Return the content of the root `zarr.json`."""
        content = asdict(self)
        dependencies = content.pop("dependencies")
        attributes = {"lensloop": content, CHECKSUM: compute_checksum(content)}
        # Every release that reads format 1 rejects unknown keys inside `lensloop`, so this has an attribute of its own.
        attributes[_DEPENDENCIES] = {"digests": dependencies, CHECKSUM: compute_checksum(dependencies)}
        return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, allow_nan=False).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> Self | None:
        """Parse `data`, the root `zarr.json`; None if it is corrupt. A later format yields only its `format`."""
        try:
            attributes = json.loads(data or b"")["attributes"]
            content = attributes["lensloop"]
            if attributes[CHECKSUM] != compute_checksum(content):
                return None
            if content["format"] > FORMAT:
                return cls([], 0.0, content["format"])
            if dependencies := attributes.get(_DEPENDENCIES):
                if dependencies[CHECKSUM] != compute_checksum(dependencies["digests"]):
                    return None
                content["dependencies"] = dependencies["digests"]
            return cls(**content)
        except ValueError, KeyError, TypeError:
            return None


def compute_checksum(content: object) -> int:
    """Return the CRC-32 of `content` after a JSON round trip, which turns every key into a string."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode())
