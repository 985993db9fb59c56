"""Schemas of `[survey]` and `[summaries]`, and of the built-in models' keys in `[simulator]` and `[observation]`.

This imports only pydantic, so that commands which only read a store start quickly.
"""

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from lensloop.simulators.registry import MODELS, SUMMARIES, Entry, is_network_summary

MAX_BINS = 20
MAX_REALISATIONS = 10_000
MIN_SIDE = 8
MIN_NSIDE, MAX_NSIDE = 16, 2048
SPHERE_DEG2 = 129600 / math.pi


def wrap_in_list(value: object) -> object:
    """Return `value` if it is a list or tuple, and otherwise a list that contains it."""
    return value if isinstance(value, list | tuple) else [value]


def _expand_to_square(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value, value]


def _wrap_shear_pair(value: object) -> object:
    """Wrap a single `[g1, g2]` in a list, so that one bin and several bins have the same structure."""
    if isinstance(value, str) or (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)):
        if isinstance(value, str) or len(value) != 2:
            raise ValueError(f'got {value!r}; expected ["g1.fits", "g2.fits"], or one such pair for each redshift bin')
        return [value]
    return value


def _check_increasing(values: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in itertools.pairwise(values)):
        raise ValueError(f"{list(values)} must increase from one value to the next")
    return values


Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=MIN_SIDE)]
Files = Annotated[tuple[str, ...], BeforeValidator(wrap_in_list), Field(min_length=1, max_length=MAX_BINS)]
PerBin = Annotated[tuple[Positive, ...], BeforeValidator(wrap_in_list), Field(min_length=1, max_length=MAX_BINS)]
Edges = Annotated[tuple[float, ...], Field(min_length=2, max_length=1001), AfterValidator(_check_increasing)]
Weighting = Literal["inverse_variance", "uniform"]
Spectrum = Literal["hmcode", "halofit"]
DEFAULT_SPECTRUM: Spectrum = "hmcode"


class StrictSettings(BaseModel):
    """The base of config tables: immutable, and rejecting unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _make_table_fields(registry: Mapping[str, Entry]) -> dict[str, Any]:
    """Return a pydantic field for each entry with its own settings class, which is imported only if it is set."""

    def make_field(entry: Entry) -> tuple[Any, None]:
        validator = AfterValidator(lambda table: None if table is None else entry.parse_table(table))
        return Annotated[Any, validator], None

    return {name: make_field(entry) for name, entry in registry.items() if entry.settings_class}


def _get_table(settings: BaseModel, name: str, entry: Entry) -> Any:
    table = getattr(settings, name, None)
    return entry.parse_table({}) if table is None and entry.settings_class else table


if TYPE_CHECKING:
    _ModelName = str

    class _ModelTables(StrictSettings): ...

    _SummaryTables = StrictSettings
else:
    _ModelName = Literal[*MODELS]
    _ModelTables = create_model("_ModelTables", __base__=StrictSettings, **_make_table_fields(MODELS))
    _SummaryTables = create_model("_SummaryTables", __base__=StrictSettings, **_make_table_fields(SUMMARIES))


class NbodySettings(StrictSettings):
    """`[simulator.nbody]`."""

    box: float | None = Field(default=None, ge=64, le=10_000)
    """Side length in Mpc/h; by default 1 to 4 times `particles`, limited by the resolution that the summaries need."""
    particles: int = Field(default=128, ge=16, le=2048, multiple_of=2)
    """Particles per side."""
    mesh: int | None = Field(default=None, le=4096)
    """Force mesh cells per side; by default twice `particles`."""
    steps: int = Field(default=10, ge=5, le=1000)
    correction: bool = True
    """Whether the mean power is corrected to that of `spectrum`."""
    references: int = Field(default=2, ge=2, le=16, multiple_of=2)
    """Number of fixed-seed runs over which the correction's transfer function is averaged."""

    @model_validator(mode="after")
    def _check_mesh(self) -> Self:
        if self.mesh is not None and self.mesh / self.particles not in (1, 2, 3, 4):
            raise ValueError(f"mesh = {self.mesh} must be 1, 2, 3 or 4 times particles = {self.particles}")
        return self


class RenderSettings(StrictSettings):
    """The keys of `[simulator]` for a simulator whose maps `[survey]` observes: built in, or external."""

    realisations: int | None = Field(default=None, ge=1, le=MAX_REALISATIONS)
    """Rows of one simulation: by default 64, or 4 on the sphere. Each has its own shape noise."""
    patches: int | None = Field(default=None, ge=1)
    """Noiseless patches of one simulation; row r uses patch r mod `patches`. The default depends on the survey."""
    source_clustering: bool = False
    """Whether sources trace the shells' density, with the bias `b_source`."""
    memory_gb: Positive | None = None
    """Memory limit of one simulation; by default the total memory of the machine that reads the config."""

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        if self.patches and self.realisations and self.patches > self.realisations:
            raise ValueError(f"patches = {self.patches} is more than realisations = {self.realisations}; lower it")
        return self


class ModelSettings(_ModelTables, RenderSettings):
    """The keys of `[simulator]` for a built-in model."""

    model: _ModelName = "lognormal"
    spectrum: Spectrum | None = None
    """The matter power spectrum. None is `DEFAULT_SPECTRUM` in a new store, and the store's own in a resumed one."""
    full_sky: bool | None = None
    """Whether footprints are spread evenly over a sphere with no ring skipped. None is as for `spectrum`."""
    shift_scale: float = Field(default=1.0, ge=0.25, le=100)
    """Multiplies the lognormal shift. A larger shift gives a more Gaussian field."""
    shells: int = Field(default=20, ge=4, le=200)
    """Number of matter shells between the observer and the sources, if the model simulates a sky."""
    nbody: NbodySettings = NbodySettings()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        valid_keys = _list_model_keys(self.model)
        for name in MODELS:
            for key in _list_model_keys(name):
                if key not in valid_keys and getattr(self, key) != ModelSettings.model_fields[key].default:
                    raise ValueError(f'{key} needs model = "{name}", but model = "{self.model}"; remove it')
        return self

    def get_model_table(self) -> Any:
        """Return the selected model's own table, such as `[simulator.nbody]`, or None if it has none."""
        return _get_table(self, self.model, MODELS[self.model])

    def make_preview_settings(self) -> Self:
        """Return these settings for the model that `lensloop inspect` runs, with the replaced model's keys reset."""
        if not (preview_model := MODELS[self.model].preview_model):
            return self
        defaults = {key: ModelSettings.model_fields[key].default for key in _list_model_keys(self.model)}
        return self.model_copy(update=defaults | {"model": preview_model})


class ExternalSettings(RenderSettings):
    """The keys of `[simulator]` for the maps of a user's simulator or of a finished suite."""

    output: Literal["convergence", "shells"]
    map_pixel_arcmin: Positive | None = None
    """Pixel side of flat convergence maps, if they are finer or larger than the survey's grid."""

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.source_clustering and self.output != "shells":
            raise ValueError(f'source_clustering needs output = "shells", but output = "{self.output}"; remove it')
        if self.map_pixel_arcmin and self.output != "convergence":
            raise ValueError("map_pixel_arcmin is for flat convergence maps, and shells are HEALPix maps; remove it")
        return self

    def make_preview_settings(self) -> ModelSettings:
        """Return the settings of the built-in model that `lensloop inspect` runs instead."""
        return ModelSettings(realisations=self.realisations, source_clustering=self.source_clustering)


def _list_model_keys(name: str) -> list[str]:
    """Return the keys of `[simulator]` that are specific to the model `name`, including its table."""
    return [key for key in (*MODELS[name].keys, name) if key in ModelSettings.model_fields]


class Smail(StrictSettings):
    """n(z) ∝ z^alpha exp(-(z / z0)^beta)."""

    z0: float = Field(ge=0.01, le=3)
    alpha: float = Field(default=2.0, gt=0, le=50)
    beta: float = Field(default=1.5, ge=0.5, le=20)


class SurveySettings(StrictSettings):
    """`[survey]`. Paths are stored as written, relative to the config's directory."""

    counts: Files | None = None
    pixels: Annotated[tuple[Side, Side], BeforeValidator(_expand_to_square)] | None = None
    """Rows and columns of a mock survey, instead of `counts`."""
    nside: int | None = Field(default=None, ge=MIN_NSIDE, le=MAX_NSIDE)
    """The HEALPix resolution of a mock survey or a catalogue on the sphere."""
    area_deg2: float | None = Field(default=None, gt=0, le=math.ceil(SPHERE_DEG2))
    """Area of a mock survey on the sphere, a cap around the south pole; by default the full sky."""
    galaxies_per_arcmin2: PerBin | None = None
    """Density in each redshift bin of a mock survey."""
    pixel_arcmin: float | None = Field(default=None, ge=0.1, le=60)
    shape_noise: PerBin | None = None
    """Standard deviation of one ellipticity component of one galaxy. A catalogue provides it, and the counts."""
    mask: str | None = None
    mask_threshold: float = Field(default=0.0, ge=0, lt=1)
    """Pixels of the mask whose coverage fraction is at or below this are masked."""
    redshifts: Files | None = None
    smail: (
        Annotated[tuple[Smail, ...], BeforeValidator(wrap_in_list), Field(min_length=1, max_length=MAX_BINS)] | None
    ) = None
    """One n(z) for each redshift bin, instead of `redshifts`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        has_grid, is_mock = self.pixels or self.nside, self.pixels or self.galaxies_per_arcmin2
        is_complete_mock = self.galaxies_per_arcmin2 and (has_grid or self.mask)
        if (has_grid or is_mock) if self.counts else (is_mock and not is_complete_mock):
            raise ValueError(
                'give either counts = "FILE", or both pixels and galaxies_per_arcmin2 for a mock survey '
                "(on the sphere, nside instead of pixels)"
            )
        if self.nside and self.pixels:
            raise ValueError(f"pixels = {self.pixels} (a flat patch) conflicts with nside = {self.nside}; remove one")
        if self.mask and (self.pixels or self.area_deg2):
            raise ValueError(f"mask = {self.mask!r} already sets the footprint; remove pixels and area_deg2")
        if self.area_deg2 and not self.nside:
            raise ValueError(f"area_deg2 = {self.area_deg2:g} requires a survey on the sphere; set nside, or remove it")
        if bool(self.redshifts) == bool(self.smail):
            raise ValueError('give either redshifts = "FILE", or smail = [{ z0 = 0.5 }] with one table for each bin')
        if self.shape_noise and max(self.shape_noise) > 1:
            raise ValueError(f"shape_noise = {max(self.shape_noise)} is above 1; give it per component, such as 0.27")
        return self


class PowerSettings(StrictSettings):
    """`[summaries.power]`. Omitted keys are derived from the patch and pixel size."""

    estimator: Literal["weighted", "raw"] = "weighted"
    """E modes of the inverse-variance-weighted shear, or E + B of the unweighted shear."""
    ell_min: Positive | None = None
    ell_max: Positive | None = None
    bands: int | None = Field(default=None, ge=1, le=1000)
    edges: Edges | None = None
    cuts: dict[str, Annotated[tuple[float, float], AfterValidator(_check_increasing)]] = Field(default_factory=dict)
    """For a bin pair such as "0-1", the range of ℓ that its bands must lie in."""

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if self.edges and (self.ell_min or self.ell_max or self.bands):
            raise ValueError("edges already sets the bands; remove ell_min, ell_max and bands")
        if self.ell_min and self.ell_max and self.ell_min >= self.ell_max:
            raise ValueError(f"ell_min = {self.ell_min:g} must be below ell_max = {self.ell_max:g}")
        return self


class PeakSettings(StrictSettings):
    """`[summaries.peaks]`. Omitted keys are derived from the pixel size and the noise level."""

    smoothing_arcmin: Positive | None = None
    """σ of the Gaussian kernel."""
    weighting: Weighting = "inverse_variance"
    edges: Edges | None = None
    """Edges of the height bins, in κ."""


class NetworkInputSettings(StrictSettings):
    """`[summaries.cnn]`: the input maps of the map network."""

    pixels: int = Field(default=96, ge=MIN_SIDE, le=1024)
    """Maximum number of pixels per side."""
    ell_max: Positive | None = None


class SummarySettings(_SummaryTables):
    """`[summaries]`. Features follow the order of `use`."""

    use: Annotated[tuple[str, ...], BeforeValidator(wrap_in_list), Field(min_length=1)] = ("power",)
    power: PowerSettings = PowerSettings()
    peaks: PeakSettings = PeakSettings()
    cnn: NetworkInputSettings = NetworkInputSettings()

    @property
    def user_summaries(self) -> list[str]:
        """The items of `use` that name a user's summary, as "FILE.py:NAME" or "MODULE:NAME"."""
        return [name for name in self.use if ":" in name]

    @property
    def uses_network(self) -> bool:
        """Whether one of the summaries feeds the map network."""
        return any(map(is_network_summary, self.use))

    def get_table(self, name: str) -> Any:
        """Return the table of the built-in summary `name`, such as `[summaries.power]`, or None if it has none."""
        return _get_table(self, name, SUMMARIES[name])

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if unknown := set(self.use) - {*SUMMARIES, *self.user_summaries}:
            expected = ", ".join(f'"{name}"' for name in SUMMARIES)
            raise ValueError(f'use contains {min(unknown)!r}; expected {expected} or "FILE.py:FUNCTION"')
        if len(set(self.use)) < len(self.use):
            raise ValueError(f"use = {list(self.use)} names a summary twice; name each once")
        return self


class ShearSettings(StrictSettings):
    """The keys of `[observation]` for shear maps."""

    shear: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_wrap_shear_pair), Field(min_length=1)] | None = None
    """Pairs of files, γ1 and γ2. A file contains one bin, or several as (bin, y, x)."""
    flip_e1: bool = False
    flip_e2: bool = False
    trust_signs: bool = False
    """Continue even if the data favour another convention."""
