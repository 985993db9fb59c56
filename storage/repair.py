"""Check every file of a store against its checksum, and restore it from its second copy."""

import io
import math
import zipfile
from collections.abc import Iterable

from lensloop.storage.arrays import get_record_copy_key, is_intact
from lensloop.storage.backends import StorageBackend
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.layout import ATTACHMENT_GROUPS, COLUMN_ROWS, COPIES, MANIFEST, SIMULATIONS, Manifest
from lensloop.storage.threads import map_in_threads

_NO_COPY_REMEDY = (
    "so is its second copy; restore it from a backup or, if this store was copied during a run, copy it again"
)


class StoreRepair:
    """One verification pass over `backend`, by the holder of its lease. `restored` lists the repaired keys."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self.restored: list[str] = []

    def restore_manifest(self) -> None:
        """Restore the manifest, or raise if both of its copies are corrupt."""
        self._require_files([MANIFEST])

    def restore_metadata(self, manifest: Manifest) -> None:
        """Restore every array and record that `manifest` counts, except the chunks of `summary` and `fast`."""
        keys = [f"{path}/zarr.json" for path in (SIMULATIONS, *manifest.tiled_paths)]
        keys += [f"{SIMULATIONS}/{name}/{key}" for name in manifest.coordinates for key in ("zarr.json", "c/0")]
        for name in manifest.column_names:
            keys.append(f"{SIMULATIONS}/{name}/zarr.json")
            tail = "/0" if name == "theta" else ""
            keys += [f"{SIMULATIONS}/{name}/c/{i}{tail}" for i in range(math.ceil(manifest.capacity / COLUMN_ROWS))]
        self._require_files(keys)
        records = [f"configs/{index}" for index in range(manifest.configs)]
        records += [f"rounds/{index}" for index in range(len(manifest.rounds))]
        for group in ATTACHMENT_GROUPS:
            copies = self._backend.list_directory(f"{COPIES}/{group}")
            records += [group, *(f"{group}/{name.removesuffix('.zip')}" for name in copies)]
        map_in_threads(self._restore_record, records + [f"held/{row}" for row in manifest.held])
        # A run continues from its last config and round.
        for group, count in (("configs", manifest.configs), ("rounds", len(manifest.rounds))):
            if count and not self._backend.read_file(key := f"{group}/{count - 1}/zarr.json"):
                raise CorruptStoreError(self._backend.location, key, _NO_COPY_REMEDY)

    def restore_files(self, keys: Iterable[str]) -> list[str]:
        """Restore each of `keys` from its other copy, and return those that have no intact copy."""
        keys = list(keys)
        return [
            key
            for key, is_recoverable in zip(keys, map_in_threads(self._restore_pair, keys), strict=True)
            if not is_recoverable
        ]

    def _require_files(self, keys: list[str]) -> None:
        if lost := self.restore_files(keys):
            raise CorruptStoreError(self._backend.location, lost[0], _NO_COPY_REMEDY)

    def _restore_pair(self, key: str) -> bool:
        content = {path: self._backend.read_file(path) for path in (key, f"{COPIES}/{key}")}
        intact = [path for path, data in content.items() if _is_intact(key, data)]
        if not intact:
            return False
        for path in content.keys() - intact:
            self._backend.write_file(path, content[intact[0]] or b"")
            if path == key:
                self.restored.append(key)
        return True

    def _restore_record(self, path: str) -> None:
        try:
            with zipfile.ZipFile(io.BytesIO(self._backend.read_file(get_record_copy_key(path)) or b"")) as archive:
                content = {key: archive.read(key) for key in archive.namelist()}
        except Exception:
            return  # zipfile raises many types on corruption. If the record is corrupt too, reading it raises.
        for key, data in content.items():
            is_inside = key.startswith(f"{path}/") and ".." not in key.split("/")
            if is_inside and self._backend.read_file(key) != data:
                self._backend.write_file(key, data)
                self.restored.append(key)


def _is_intact(key: str, data: bytes | None) -> bool:
    return Manifest.decode(data) is not None if key == MANIFEST else is_intact(key, data)
