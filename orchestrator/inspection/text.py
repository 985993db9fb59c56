"""Format the result of `lensloop inspect` as lines of text."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from lensloop.learners.checks.verdict import SIGNIFICANCE_LEVEL
from lensloop.orchestrator.formatting.status_text import format_conventions
from lensloop.orchestrator.formatting.text import escape_control_characters, format_duration

_EXCLUSION_REASONS = {"unselected": "not selected", "missing": "with missing values", "masked": "outside the mask"}


def format_inspection_lines(facts: Mapping[str, Any]) -> list[str]:
    """Format `facts`, the object that `lensloop inspect --json` prints."""
    grid, cost = facts["grid"], facts["cost"]
    geometry = (
        f"HEALPix, nside {grid['nside']}" if grid["nside"] else "a patch of {} × {} pixels".format(*grid["shape"])
    )
    lines = [f"Survey: {facts['area_deg2']:.4g} deg² on {geometry} ({grid['pixel_arcmin']:.3g}′ each)."]
    lines += [
        f"  bin {index}: {row['galaxies_per_arcmin2']:.3g} galaxies per arcmin², shape noise {row['shape_noise']:.3f}, "
        f"mean z {row['mean_z']:.3f}"
        for index, row in enumerate(facts["bins"])
    ]
    if catalogue := facts["catalogue"]:
        rows = catalogue["rows"]
        excluded = "".join(f", {rows[key]:,} {reason}" for key, reason in _EXCLUSION_REASONS.items() if rows.get(key))
        lines += [
            f"Catalogue: {rows['used']:,} of {rows['rows']:,} rows used{excluded}.",
            "  columns: " + ", ".join(f"{role} = {name}" for role, name in catalogue["columns"].items()),
            *(
                f"  bin {index}: response {response:.3f}, mean shear ({mean[0]:.1e}, {mean[1]:.1e})"
                for index, (response, mean) in enumerate(
                    zip(catalogue["response"], catalogue["mean_shear"], strict=True)
                )
            ),
        ]
    if facts["conventions"]:
        lines.append(format_conventions(facts["conventions"]))
    if b_modes := facts["b_modes"]:
        verdict = (
            "as noise and the mask make them"
            if b_modes["p_value"] >= SIGNIFICANCE_LEVEL
            else "NOT those of noise and the mask"
        )
        lines.append(f"B modes: {verdict} ({_format_chi_squared(b_modes)}).")
    if facts["summaries"]:
        point = ", ".join(f"{name} = {value:.3g}" for name, value in facts["fiducial"].items())
        lines.append(f"Summaries: {facts['features']}, against {point}: {_format_chi_squared(facts['summaries'])}.")
    else:
        lines.append(f"Summaries: {facts['features']}, hidden since the config is blind.")
    lines += [
        f"Time: about {format_duration(cost['simulations'] * cost['simulation_seconds'])} for "
        f"{cost['simulations']:,} simulations ({format_duration(cost['simulation_seconds'])} each), "
        f"which the workers share, and {format_duration(cost['learning_seconds'])} of learning.",
        f"Memory: about {decimal(int(cost['worker_bytes']))} for each worker, and "
        f"{decimal(int(cost['learner_bytes']))} for the learner. Disk: about {decimal(int(cost['disk_bytes']))}.",
    ]
    return [escape_control_characters(line) for line in lines]


def _format_chi_squared(result: Mapping[str, float]) -> str:
    return "χ² = {chi_squared:.3g} where simulations give {expected:.3g}, p = {p_value:.2g}".format_map(result)
