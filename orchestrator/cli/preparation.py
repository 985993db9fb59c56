"""Commands that come before a run: `init`, `inspect` and `simulate`."""

from pathlib import Path

import lensloop
from lensloop.orchestrator.cli.output import JsonResult
from lensloop.orchestrator.cli.parser import StringList, app
from lensloop.orchestrator.errors import InputError


@app.command(sort_key=0)
def init(folder: Path, /) -> None:
    """Write a working config, and a simulator to start from.

    Args:
        folder: The directory to write them to.
    """
    config = lensloop.init(folder)
    print(f"Wrote {config} and its simulator. Try: lensloop run {config} --store {folder / 'run.zarr'}")


@app.command(sort_key=0.5)
def inspect(config: Path, /, *, out: Path | None = None, json: bool = False) -> JsonResult:
    """Show the survey, the observation and what a run would cost, before any simulation is spent.

    Args:
        config: A TOML file with a built-in simulator.
        out: The figure, as PNG, PDF or SVG. By default CONFIG-inspect.png, in the working directory.
        json: Print one JSON object, and draw a figure only if --out names one.
    """
    from lensloop.orchestrator.plotting.render import require_figure_format, save_figure

    if out := out or (None if json else Path(f"{config.stem}-inspect.png")):
        require_figure_format(out)
    inspection = lensloop.inspect(config)
    if not json:
        print("\n".join(inspection.lines()))
    if out:
        save_figure(inspection.figure(), out)
        print(f"Maps, n(z) and summaries: {out.absolute()}")
    return inspection.facts if json else None


@app.command(sort_key=10)
def simulate(config: Path, /, *, at: StringList = None, seed: int, out: Path) -> None:
    """Run one simulation, without Ray.

    Args:
        config: A TOML file. It needs no observation or budget.
        at: NAME=VALUE, for each free parameter.
        seed: From 0 to 2**31 - 1.
        out: A .npz file for the summary and the maps.
    """
    import numpy as np

    from lensloop.orchestrator.paths import prepare_output_path

    values = {}
    for item in at or ():
        name, _, value = item.rpartition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise InputError(f"--at {item}: expected NAME=VALUE, such as omega_m=0.3") from None
    with prepare_output_path(out):
        pass  # An unwritable path is rejected before the simulation is spent.
    arrays = lensloop.simulate(config, values, seed)
    with prepare_output_path(out), out.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    realisation_count, feature_count = arrays["summary"].shape
    print(
        f"Wrote {out}: summary has shape ({realisation_count}, {feature_count}), that is {realisation_count} "
        f"realisation{'s' * (realisation_count != 1)} of {feature_count} feature{'s' * (feature_count != 1)}."
    )
