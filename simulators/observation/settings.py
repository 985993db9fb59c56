"""The keys of `[observation]` for a catalogue. This module imports only pydantic."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lensloop.simulators.settings import MAX_BINS, Edges, PerBin, ShearSettings, StrictSettings, wrap_in_list

OptionalName = str | Literal[False] | None
"""A name; false to decline it; or None to detect it."""


def _wrap_single_pair(value: object) -> object:
    is_pair = isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value)
    return [value] if is_pair else value


class ColumnSettings(StrictSettings):
    """`[observation.columns]`: the column of each role."""

    ra: str | None = None
    dec: str | None = None
    e1: str | None = None
    e2: str | None = None
    weight: OptionalName = None
    response: OptionalName = None
    r11: OptionalName = None
    r22: OptionalName = None
    e_rms: OptionalName = None
    """The intrinsic rms per component, if e1 and e2 are distortions."""
    m: OptionalName = None
    c1: OptionalName = None
    c2: OptionalName = None
    z: OptionalName = None
    bin: OptionalName = None


class CatalogueSettings(ShearSettings):
    """The keys of `[observation]` for shear maps or a catalogue."""

    catalogue: Annotated[tuple[str, ...], BeforeValidator(wrap_in_list), Field(min_length=1)] | None = None
    columns: ColumnSettings = ColumnSettings()
    ignore_columns: Annotated[tuple[str, ...], BeforeValidator(wrap_in_list)] = ()
    """Names or glob patterns of columns that are treated as absent."""
    radians: bool = False
    """Whether RA and DEC are in radians, whatever the file declares."""
    cuts: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """For a column, the inclusive range of values to keep."""
    selection_file: OptionalName = None
    """An HDF5 file with the row indices `index/select*`; by default the catalogue itself."""
    bin_file: str | None = None
    """A table with the catalogue's rows, which holds the column `bin` or `z`."""
    z_edges: Edges | None = None
    bin_labels: (
        Annotated[tuple[int, ...], BeforeValidator(wrap_in_list), Field(min_length=1, max_length=MAX_BINS)] | None
    ) = None
    response: PerBin = (1.0,)
    """Multiplies the mean of the response columns, or replaces one derived from `e_rms` or sheared ellipticities."""
    metacal_shear: float = Field(default=0.01, gt=0, le=0.2)
    """The artificial shear of each of metacalibration's sheared images."""
    selection_response: bool = True
    additive_bias: (
        Annotated[tuple[tuple[float, float], ...], BeforeValidator(_wrap_single_pair), Field(min_length=1)] | None
    ) = None

    @model_validator(mode="after")
    def _check_catalogue(self) -> Self:
        catalogue_keys = CatalogueSettings.model_fields.keys() - ShearSettings.model_fields.keys()
        given_keys = sorted(catalogue_keys & self.model_dump(exclude_defaults=True).keys())
        if given_keys and not self.catalogue:
            raise ValueError(f"{given_keys[0]} applies only to a catalogue; remove it")
        if (self.selection_file or self.bin_file) and (file_count := len(self.catalogue or ())) > 1:
            raise ValueError(f"selection_file and bin_file need a catalogue of one file, not {file_count}; join them")
        if self.z_edges and self.bin_labels:
            raise ValueError("z_edges and bin_labels both set the redshift bins; remove one")
        if self.bin_labels and len(set(self.bin_labels)) < len(self.bin_labels):
            raise ValueError(f"bin_labels = {list(self.bin_labels)} has a label twice; give each once")
        return self
