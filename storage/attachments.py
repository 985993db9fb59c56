"""Named records that are derived from a run's rounds, such as its analyses. The run itself never reads them.

Each group of `ATTACHMENT_GROUPS` holds numbered records. Its own attributes map names to numbers, and are written
last, so they commit a record as the manifest commits a round.
"""

from collections.abc import Mapping
from typing import Any

from lensloop.storage.arrays import write_record
from lensloop.storage.layout import Labelled
from lensloop.storage.reader import Store
from lensloop.storage.writer import borrow_writer


def list_attachments(store: Store, group: str) -> dict[str, str]:
    """Return the path of each record of `group` in `store`, by name, in the order of their first writing."""
    return {name: f"{group}/{number}" for name, number in _read_index(store, group)["names"].items()}


def add_attachment(
    store: Store, group: str, name: str, arrays: Mapping[str, Labelled], attrs: Mapping[str, Any]
) -> str:
    """Store a record, which replaces any earlier one of its name, and return its path.

    Args:
        store: A store whose lease is free. It is held during this call.
        group: One of `ATTACHMENT_GROUPS`.
        name: Any text; it is not part of a path.
        arrays: (dimension names, values) by name.
        attrs: JSON attributes.
    """
    with borrow_writer(store) as writer:
        index = _read_index(writer, group)
        if not (number := index["count"]):
            write_record(writer.backend, group, {}, index)  # Zarr warns about a directory that is not a group.
        write_record(writer.backend, f"{group}/{number}", arrays, attrs)
        write_record(writer.backend, group, {}, {"count": number + 1, "names": index["names"] | {name: number}})
    return f"{group}/{number}"


def remove_attachment(store: Store, group: str, name: str) -> None:
    """Remove `name` from the index of `group` in `store`, whose lease must be free. The record's files stay."""
    with borrow_writer(store) as writer:
        index = _read_index(writer, group)
        names = {other: number for other, number in index["names"].items() if other != name}
        write_record(writer.backend, group, {}, index | {"names": names})


def _read_index(store: Store, group: str) -> dict[str, Any]:
    return {"count": 0, "names": {}} if store.backend.read_file(f"{group}/zarr.json") is None else store.attrs(group)
