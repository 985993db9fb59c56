"""Assign a catalogue's columns to roles, and reject calibration columns that would be ignored."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import format_names, resolve_name, wrap_read_errors
from lensloop.simulators.io.headers import parse_angle_unit, parse_dimensionless_unit
from lensloop.simulators.io.tables import Table
from lensloop.simulators.observation.settings import CatalogueSettings, ColumnSettings

REQUIRED_ROLES = ("ra", "dec", "e1", "e2")
SHEARS = ("1p", "1m", "2p", "2m")
"""Metacalibration's artificial shears: the component, then plus or minus."""
SELECTION_COLUMN = "index_select"
"""The virtual column, 1 or 0, that holds an HDF5 index of selected rows."""

_ELLIPTICITY_NAMES = (
    "e# g# gamma# eps# epsilon# ell# ellipticity# shear# she_e# mcal_g# gauss_g# "
    "ishape_hsm_regauss_e# i_hsmshaperegauss_e#"
)
_STANDARD_NAMES = {
    "ra": "ra raj2000 alpha_j2000 ra_deg ra_gal right_ascension alpha_sky coord_ra ira",
    "dec": "dec decj2000 dej2000 delta_j2000 dec_deg dec_gal declination delta_sky coord_dec idec",
    "e1": _ELLIPTICITY_NAMES.replace("#", "1"),
    "e2": _ELLIPTICITY_NAMES.replace("#", "2"),
    "weight": "weight weights w wgt shear_weight lensfit_weight",
    "response": "response shear_response",
    "r11": "r11",
    "r22": "r22",
    "e_rms": "",
    "m": "m m_bias shear_bias_m",
    "c1": "c1 shear_bias_c1",
    "c2": "c2 shear_bias_c2",
    "z": "z redshift z_b z_phot photo_z photoz_best z_mean mean_z",
    "bin": "bin z_bin tomo_bin source_bin tomographic_bin bhat zbin_mcal hsc_y3_zbin",
}
"""Names that have the same meaning in every survey. `r` is not one, since it is often a magnitude."""
_HSC_PREFIXES = ("", "ishape_hsm_regauss_derived_", "i_hsmshaperegauss_derived_")
_HSC_SUFFIXES = {
    "weight": "weight shape_weight",
    "e_rms": "rms_e e_rms",
    "m": "shear_bias_m bias_m",
    "c1": "shear_bias_c1 bias_c1",
    "c2": "shear_bias_c2 bias_c2",
}
"""These calibrate HSC's distortions, so they are not detected beside any other ellipticity."""
_CANDIDATE_PATTERNS = {
    "weight": (r"\w*(weight|wgt|wght)\w*|w|wts?|w\d|ivar|inv(erse)?_?var\w*", np.inf),
    "response": (
        r"\w*(resp|sens|calib)\w*|cal|r_?(11|22|gamma|shear|sel|tot|mean|avg)\w*"
        # Elsewhere in a name, r is the photometric band.
        r"|^((mcal|metacal|shear|mean|total)_)?r_?[gs]?_?[12]?$",
        3.0,
    ),
    "e_rms": (r"e_?rms|rms_?e", 1.0),
    "c1": (r"c_?1|c|c_?(bias|corr)_?1?|(add|additive)(_?bias)?_?1?", 0.5),
    "c2": (r"c_?2|c_?(bias|corr)_?2|(add|additive)(_?bias)?_?2", 0.5),
    "m": (r"m[12]?|m(bias|corr?|sel|cal$)|mult\w*|opm|\w*bias|correction", 1.5),
}
"""For each role, the words in the name of a column that may hold it, and a bound on its median magnitude."""
_UNRELATED_WORDS = r"\w*(psf|flag|err|mag|flux)\w*|corrected"
_SELECTION_WORDS = r"flags?_select|select|(mdet|mcal)_step|shear_type"


@dataclass(frozen=True)
class ColumnMap:
    """The columns of one table that are read."""

    roles: dict[str, str]
    """The column of each role. Sheared ellipticities have the roles e1_1p, e1_1m, e2_2p and e2_2m."""
    scales: dict[str, float]
    """For each role, the factor from its declared unit to degrees or to a pure number."""
    cuts: dict[str, tuple[float, float]]
    """The inclusive range to keep of each column."""
    sheared_names: dict[str, dict[str, str]]
    """For each shear, the sheared counterpart of each column that selects or weights galaxies. May be empty."""
    is_distortion: bool
    """Whether e1 and e2 are distortions, whose response to shear is 2 (1 - e_rms²)."""


def has_roles(names: Sequence[str], settings: ColumnSettings, roles: Sequence[str]) -> bool:
    """Return whether `names` has, for each of `roles`, a standard name or the one that `settings` gives."""
    normalised = set(map(_normalise_name, names))
    return all(
        normalised & set(map(_normalise_name, [*_STANDARD_NAMES[role].split(), getattr(settings, role) or role]))
        for role in roles
    )


def find_column(table: Table, settings: ColumnSettings, role: str, is_hsc: bool = False) -> str | None:
    """Return the column of `table` for `role`, or None.

    Args:
        table: The catalogue.
        settings: The columns that the config names or declines.
        role: A field of `settings`.
        is_hsc: Whether to detect HSC's calibration columns too.
    """
    if (configured := getattr(settings, role)) is not None:
        return resolve_name(table.path, "column", configured, table.names) if configured else None
    standard_names = _STANDARD_NAMES[role].split()
    if is_hsc or role == "weight":
        suffixes = _HSC_SUFFIXES.get(role, "").split()
        standard_names += [prefix + suffix for prefix in _HSC_PREFIXES for suffix in suffixes]
    normalised = set(map(_normalise_name, standard_names))
    matches = [name for name in table.names if _normalise_name(name) in normalised]
    matches = [name for name in matches if _normalise_name(name) == role] or matches
    key = f"observation.columns.{role}"
    if len(matches) > 1:
        raise SimulatorError(f"{table.path}: any of {format_names(matches)} may be {role}; name one with {key}")
    if not matches and role in REQUIRED_ROLES:
        raise SimulatorError(
            f"{table.path} has no column for {role}; name one of {format_names(table.names)} with {key}"
        )
    return matches[0] if matches else None


def find_sheared_columns(names: Sequence[str], name: str) -> dict[str, str]:
    """Return the counterparts of the column `name` among `names`, such as `name_1p`, by shear."""
    return {
        shear: other
        for other in names
        for shear in SHEARS
        if shear in (key := _normalise_name(other))
        and key.replace("sheared", "").replace(shear, "", 1) == _normalise_name(name)
    }


def map_columns(table: Table, settings: CatalogueSettings) -> ColumnMap:
    """Return the columns of `table` that `settings` and the standard names select."""
    path, configured = table.path, settings.columns
    roles = {role: name for role in REQUIRED_ROLES if (name := find_column(table, configured, role))}
    has_distortion_name = bool(re.search(r"regauss|distortion", roles["e1"].lower()))
    for role in ("weight", "response", "r11", "r22", "e_rms", "m", "c1", "c2", "z" if settings.z_edges else "bin"):
        if name := find_column(table, configured, role, has_distortion_name):
            roles[role] = name
    for present, absent in (("r11", "r22"), ("r22", "r11")):
        if present in roles and absent not in roles:
            raise SimulatorError(f"{path} has {roles[present]} but no {absent}; name both in observation.columns")
    if len(sources := [role for role in ("response", "r11", "e_rms") if role in roles]) > 1:
        raise SimulatorError(
            f"{path} has both {roles[sources[0]]} and {roles[sources[1]]}, which each give the response; "
            f"set observation.columns.{sources[0]} or {sources[1]} to false"
        )
    if not sources and False not in (configured.response, configured.r11):
        sheared = {
            f"e{shear[0]}_{shear}": find_sheared_columns(table.names, roles[f"e{shear[0]}"]).get(shear, "")
            for shear in SHEARS
        }
        roles |= sheared if all(sheared.values()) else {}
    if has_distortion_name and not sources and configured.e_rms is None and set(settings.response) == {1}:
        raise SimulatorError(
            f"{path}: {roles['e1']} is a distortion, which needs the responsivity 2 (1 - e_rms²); name "
            "observation.columns.e_rms, or give observation.response. If it is a shear, set e_rms to false"
        )

    cuts = {resolve_name(path, "column", name, table.names): limits for name, limits in settings.cuts.items()}
    if SELECTION_COLUMN in table.names:
        cuts[SELECTION_COLUMN] = (1, 1)
    is_metacal, sheared_names = "r11" in roles or "e1_1p" in roles, {}
    if is_metacal and settings.selection_response:
        selectors = [*cuts, *(roles[role] for role in ("weight", "z", "bin") if role in roles)]
        sheared_names = _map_sheared_selectors(table, selectors)
    is_distortion = "e_rms" in roles or (has_distortion_name and "response" not in roles)
    columns = ColumnMap(roles, _get_scales(table, roles, settings.radians), cuts, sheared_names, is_distortion)
    _reject_unused_calibration(table, configured, columns, is_metacal)
    return columns


def _normalise_name(name: str) -> str:
    """Return `name` in lower case, without separators, a unit in brackets, or an "unsheared" label."""
    return re.sub(r"[(\[].*|unsheared|noshear|[\W_]", "", name.lower())


def _map_sheared_selectors(table: Table, selectors: Sequence[str]) -> dict[str, dict[str, str]]:
    sheared_names: dict[str, dict[str, str]] = {}
    for name in selectors:
        counterparts = find_sheared_columns(table.names, name)
        if (counterparts or name == SELECTION_COLUMN) and (missing := [s for s in SHEARS if s not in counterparts]):
            raise SimulatorError(
                f"{table.path}: {name} has no counterpart for the shears {format_names(missing)}, which the selection "
                "response needs; add them, or set observation.selection_response = false"
            )
        for shear, counterpart in counterparts.items():
            sheared_names.setdefault(shear, {})[name] = counterpart
    return sheared_names


def _get_scales(table: Table, roles: Mapping[str, str], is_radians: bool) -> dict[str, float]:
    units = {role: table.units.get(name, "") for role, name in roles.items()}
    scales = {role: parse_dimensionless_unit(unit) for role, unit in units.items()}
    for role, other in (("ra", "dec"), ("dec", "ra")):
        # A header that declares radians for one coordinate means them for both.
        unit = "rad" if is_radians else units[role] or "rad" * units[other].lower().startswith("rad") or "deg"
        if (scale := parse_angle_unit(unit)) is None and not re.search(r"(?i)2000|icrs|deg|none|unknown", unit):
            raise SimulatorError(
                f"{table.path}: column {roles[role]} has the unit {unit!r}; "
                "expected deg, rad, arcmin, arcsec or hourangle: correct the header"
            )
        scales[role] = scale or 1.0
    return scales


def _reject_unused_calibration(table: Table, settings: ColumnSettings, columns: ColumnMap, is_metacal: bool) -> None:
    """Raise if an unused column may be a weight, a calibration or a selection whose role the config leaves open."""
    decided_roles = {role for role, name in settings if name is not None}
    if decided_roles & {"r11", "r22"}:
        decided_roles.add("response")
    used_names = {*columns.roles.values(), *columns.cuts}
    candidates: dict[str, list[str]] = {}
    for name in table.names:
        words = re.sub(r"[\W_]+", "_", re.sub(r"[(\[].*", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))).lower()
        if name in used_names or name.startswith(SELECTION_COLUMN):
            continue
        if _has_word(words, r"(sheared)?[12][pm]") or re.fullmatch(r"(e|g)_?[12]?[12][pm]", words):
            role = "" if is_metacal else "response"
        elif _has_word(words, _SELECTION_WORDS):
            role = "" if SELECTION_COLUMN in columns.cuts else "selection"
        elif _has_word(words, _UNRELATED_WORDS):
            role = ""
        else:
            role = next((role for role, (pattern, _) in _CANDIDATE_PATTERNS.items() if _has_word(words, pattern)), "")
            role = role if role and _has_plausible_values(table, name, _CANDIDATE_PATTERNS[role][1]) else ""
        if role and role not in decided_roles:
            candidates.setdefault(role, []).append(name)
    if candidates:
        causes = [f"{format_names(names, 8)} may be the {role}" for role, names in candidates.items()]
        keys = {"observation.cuts" if role == "selection" else f"observation.columns.{role}" for role in candidates}
        raise SimulatorError(
            f"{table.path}: {'; '.join(causes)}, but would not be used. Name each column that applies in "
            f"{' or '.join(sorted(keys))}, and decline the others with observation.ignore_columns"
        )


def _has_word(words: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|_)({pattern})(_|$)", words))


def _has_plausible_values(table: Table, name: str, max_magnitude: float) -> bool:
    """Return whether the column's first rows are numbers below `max_magnitude`, unlike magnitudes and masses."""
    with wrap_read_errors(table.path, "a table"):
        values = next(table.read_columns([name]), [np.empty(0)])[0]
    if values.dtype.kind not in "iuf":
        return False
    magnitudes = np.abs(values.astype(float))
    # The first rows may all be null values, such as NaN or -9999.
    magnitudes = magnitudes[(magnitudes < 90) & (magnitudes > 0)]
    return not magnitudes.size or bool(np.median(magnitudes) < max_magnitude)
