"""The parameters of the built-in models, and their valid ranges."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.registry import MODELS
from lensloop.simulators.settings import MAX_BINS, ExternalSettings, ModelSettings, RenderSettings

DEFAULT_PARAMETERS = {"h": 0.7, "n_s": 0.95, "omega_b": 0.044}
"""As in Jeffrey, Alsing & Lanusse 2021."""
COSMOLOGY_RANGES = {
    "omega_m": (0.05, 1.0),
    "sigma_8": (0.1, 2.5),
    "h": (0.4, 1.0),
    "n_s": (0.7, 1.3),
    "omega_b": (0.01, 0.1),
}
EXTENSION_RANGES = {
    "w": (-2.0, -1 / 3),
    "wa": (-3.0, 2.0),
    "m_nu": (0.0, 1.0),
    "a_ia": (-10.0, 10.0),
    "eta_ia": (-10.0, 10.0),
    "log10_mc": (12.0, 16.0),
    "log10_t_agn": (7.0, 8.5),
    "b_source": (0.0, 3.0),
}
"""Optional parameters, which have no effect when omitted."""
SPECTRUM_NAMES = (*COSMOLOGY_RANGES, "w", "wa", "m_nu", "log10_mc", "log10_t_agn")
"""The parameters that the matter power spectrum depends on."""
DISTANCE_NAMES = ("omega_m", "h", "w", "wa", "m_nu")
"""The parameters that distances and the growth factor depend on."""
SHEAR_BIAS_RANGE = (-0.9, 0.9)
REDSHIFT_SHIFT_RANGE = (-0.5, 0.5)
MAX_BARYON_FRACTION = 0.9
NEUTRINO_EV = 93.14
"""The sum of neutrino masses, in eV, for which Ων h² = 1."""
MAX_NEUTRINO_FRACTION = 0.3
"""The largest Ων / Ωm that the fit of Eisenstein & Hu 1999 covers."""
_TOLERANCE = 1e-9
_COMMON_SPELLINGS = {"w0": "w", "omegam": "omega_m"}


def list_shear_bias_names(bin_count: int) -> list[str]:
    """Return the shear bias parameter names of `bin_count` redshift bins, starting with `m1`."""
    return [f"m{number}" for number in range(1, bin_count + 1)]


def list_redshift_shift_names(bin_count: int) -> list[str]:
    """Return the redshift shift parameter names of `bin_count` redshift bins, starting with `dz1`."""
    return [f"dz{number}" for number in range(1, bin_count + 1)]


def list_kernel_names(bin_count: int) -> list[str]:
    """Return the systematics of `bin_count` redshift bins that act on matter shells: all but the shear biases."""
    return [*list_redshift_shift_names(bin_count), "a_ia", "eta_ia", "b_source"]


def select_model_parameters(params: Mapping[str, float], bin_count: int) -> dict[str, float]:
    """Return those of `params` that a built-in model with `bin_count` redshift bins knows."""
    return {name: value for name, value in params.items() if name in _list_limits(bin_count)}


def check_fast_names(names: Iterable[str], bin_count: int = MAX_BINS) -> None:
    """Raise `SimulatorError` unless each of `names` is a systematic of `bin_count` bins, which may be fast."""
    if invalid := set(names) - {*list_shear_bias_names(bin_count), *list_kernel_names(bin_count)}:
        raise SimulatorError(
            f"parameters.{min(invalid)} cannot be fast, since the matter depends on it; remove fast = true. "
            "Expected only m1, m2, …, dz1, dz2, …, a_ia, eta_ia or b_source to be fast"
        )


def check_parameters(
    model_settings: RenderSettings, ranges: Mapping[str, tuple[float, float]], bin_count: int = MAX_BINS
) -> None:
    """Reject unknown or missing parameters, and priors that extend outside the model's range.

    Args:
        model_settings: The `[simulator]` table.
        ranges: Minimum and maximum of each free or fixed parameter, and of `s_8`.
        bin_count: Number of redshift bins. A shear bias or redshift shift of a higher bin is rejected.

    Raises:
        SimulatorError: For the first invalid parameter.
    """
    if isinstance(model_settings, ExternalSettings):
        _check_external_parameters(model_settings, ranges, bin_count)
        return
    assert isinstance(model_settings, ModelSettings)
    model_label, limits = f"the {model_settings.model} model", _list_limits(bin_count)
    for name in ranges:
        if name not in limits and name != "s_8":
            suggestions = difflib.get_close_matches(name.lower(), [*limits, "s_8"], n=1, cutoff=0.5)
            remedy = f"did you mean {suggestions[0]}?" if suggestions else "remove it."
            raise SimulatorError(
                f"parameters.{name} is unknown to {model_label}; {remedy} "
                f"Expected {', '.join(COSMOLOGY_RANGES | EXTENSION_RANGES)}, or a redshift bin's shear bias "
                "(m1, m2, …) or redshift shift (dz1, dz2, …)"
            )
    for name in COSMOLOGY_RANGES:
        if name not in ranges and name not in DEFAULT_PARAMETERS:
            raise SimulatorError(
                f"parameters.{name} is missing, and {model_label} needs it; give it a prior or a value"
            )

    bounds = (
        {name: (value, value) for name, value in DEFAULT_PARAMETERS.items()} | dict(ranges) | _restrict_by_s_8(ranges)
    )
    _check_limits(bounds, limits, model_label)
    if bounds["omega_b"][1] > MAX_BARYON_FRACTION * bounds["omega_m"][0] + _TOLERANCE:
        raise SimulatorError(
            f"parameters.omega_b is up to {bounds['omega_b'][1]:g} and omega_m down to {bounds['omega_m'][0]:g}; "
            f"{model_label} expects baryons to be at most {MAX_BARYON_FRACTION:.0%} of the matter. "
            "Lower omega_b, or raise omega_m"
        )
    omega_nu = bounds.get("m_nu", (0, 0))[1] / (NEUTRINO_EV * bounds["h"][0] ** 2)
    max_omega_nu = min(
        MAX_NEUTRINO_FRACTION * bounds["omega_m"][0], MAX_BARYON_FRACTION * bounds["omega_m"][0] - bounds["omega_b"][1]
    )
    if omega_nu > max_omega_nu + _TOLERANCE:
        raise SimulatorError(
            f"parameters.m_nu is up to {bounds['m_nu'][1]:g} eV, or Ων = {omega_nu:.3g}; expected Ων of at most "
            f"{max_omega_nu:.3g} at omega_m = {bounds['omega_m'][0]:g}. Lower m_nu or omega_b, or raise omega_m"
        )
    _check_extensions(model_settings, ranges)


def _list_limits(bin_count: int) -> dict[str, tuple[float, float]]:
    limits = COSMOLOGY_RANGES | EXTENSION_RANGES | dict.fromkeys(list_shear_bias_names(bin_count), SHEAR_BIAS_RANGE)
    return limits | dict.fromkeys(list_redshift_shift_names(bin_count), REDSHIFT_SHIFT_RANGE)


def _check_limits(
    bounds: Mapping[str, tuple[float, float]], limits: Mapping[str, tuple[float, float]], model_label: str
) -> None:
    for name, (min_value, max_value) in limits.items():
        low, high = bounds.get(name, (min_value, max_value))
        if not (min_value - _TOLERANCE <= low and high <= max_value + _TOLERANCE):
            received = f"ranges from {low:g} to {high:g}" if low < high else f"is {low:g}"
            remedy = "narrow its prior, or cut it with bounds = [low, high]" if low < high else "change its value"
            raise SimulatorError(
                f"parameters.{name} {received}, but {model_label} expects {min_value:g} to {max_value:g}; {remedy}"
            )


def _check_external_parameters(
    settings: ExternalSettings, ranges: Mapping[str, tuple[float, float]], bin_count: int
) -> None:
    """Check the parameters that lensloop applies to external maps. All others belong to the user's simulator."""
    has_shells, kernel_names = settings.output == "shells", list_kernel_names(MAX_BINS)
    systematics = [*list_shear_bias_names(bin_count), *list_kernel_names(bin_count)]
    applied_names = [*systematics, *DISTANCE_NAMES] if has_shells else systematics
    spellings = {name.replace("_", ""): name for name in applied_names} | (_COMMON_SPELLINGS if has_shells else {})
    for name in ranges:
        if name in kernel_names and not has_shells:
            raise SimulatorError(
                f'parameters.{name} needs output = "shells", but output = "{settings.output}"; remove it, or rename '
                "it if your simulator applies it"
            )
        if re.fullmatch(r"(m|dz)\d+", name) and name not in systematics:
            raise SimulatorError(
                f"parameters.{name} names no redshift bin; expected 1 to {bin_count}. Remove or rename it"
            )
        if (expected := spellings.get(name.lower().replace("_", ""))) and expected not in ranges:
            raise SimulatorError(
                f"parameters.{name} would not be applied to the maps; rename it to {expected}, or add "
                f'{expected} = {{ derived = "{name}" }}'
            )
    if has_shells and "omega_m" not in ranges:
        raise SimulatorError(
            'parameters.omega_m is missing, and the lensing kernels of output = "shells" need it; give it a prior, '
            "a value or a derived expression"
        )
    limits = {name: limit for name, limit in _list_limits(bin_count).items() if name in applied_names}
    restricted = _restrict_by_s_8(ranges) if {"omega_m", "sigma_8"} <= ranges.keys() else {}
    _check_limits({**ranges, **restricted}, limits, "the survey's model")
    _check_systematics(settings, ranges)


def _check_extensions(model_settings: ModelSettings, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Reject an optional parameter that would have no effect, or that conflicts with another."""
    nonzero = {name for name, bounds in ranges.items() if any(bounds)}
    if "m_nu" in nonzero and not MODELS[model_settings.model].supports_neutrinos:
        raise SimulatorError(
            f'parameters.m_nu: the {model_settings.model} model has no neutrinos; remove it, or use model = "lognormal"'
        )
    feedback_names = [name for name in ("log10_mc", "log10_t_agn") if name in ranges]
    if len(feedback_names) > 1:
        raise SimulatorError("parameters.log10_t_agn and log10_mc would both apply baryonic feedback; remove one")
    if feedback_names and not model_settings.nbody.correction:
        raise SimulatorError(
            f"parameters.{feedback_names[0]} acts through the correction; set simulator.nbody.correction = true"
        )
    if "log10_t_agn" in ranges and model_settings.spectrum == "halofit":
        raise SimulatorError(
            'parameters.log10_t_agn is a parameter of HMcode, but simulator.spectrum = "halofit"; use log10_mc, '
            'or set spectrum = "hmcode"'
        )
    if (early_w := ranges.get("w", (-1.0,))[0] + ranges.get("wa", (0.0,))[0]) >= 0:
        raise SimulatorError(
            f"parameters: w + wa is {early_w:g}, so dark energy dominates at early times; expected a negative sum"
        )
    _check_systematics(model_settings, ranges)


def _check_systematics(model_settings: RenderSettings, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Reject a parameter of alignments or source clustering that would have no effect."""
    nonzero = {name for name, bounds in ranges.items() if any(bounds)}
    if "eta_ia" in nonzero and "a_ia" not in ranges:
        raise SimulatorError("parameters.eta_ia is the redshift slope of a_ia, which is missing; add a_ia")
    if "b_source" in nonzero and not model_settings.source_clustering:
        raise SimulatorError(
            "parameters.b_source has no effect without source clustering; set simulator.source_clustering = true"
        )
    if model_settings.source_clustering and "b_source" not in ranges:
        raise SimulatorError(
            "simulator.source_clustering needs parameters.b_source; give it a prior or a value, such as 1"
        )


def _restrict_by_s_8(ranges: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Return the ranges of Ωm and σ8 that are compatible with the range of S8 = σ8 (Ωm / 0.3)^0.5."""
    (om_low, om_high), (sigma_low, sigma_high) = ranges["omega_m"], ranges["sigma_8"]
    if "s_8" not in ranges or min(om_low, sigma_low) < 0 or min(om_high, sigma_high) <= 0:
        return {}
    low, high = max(ranges["s_8"][0], 0), ranges["s_8"][1]
    om_max = 0.3 * (high / sigma_low) ** 2 if sigma_low else math.inf
    sigma_max = high * math.sqrt(0.3 / om_low) if om_low else math.inf
    restricted = {
        "omega_m": (max(om_low, 0.3 * (low / sigma_high) ** 2), min(om_high, om_max)),
        "sigma_8": (max(sigma_low, low * math.sqrt(0.3 / om_high)), min(sigma_high, sigma_max)),
    }
    return {name: bounds for name, bounds in restricted.items() if ranges[name][0] < ranges[name][1]}
