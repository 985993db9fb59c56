"""Commands that read or unblind a store: `status`, `check`, `export`, `unblind`, `monitor` and `report`."""

import sys
import time
from pathlib import Path

import lensloop
from lensloop.orchestrator.cli.output import JsonResult, print_status
from lensloop.orchestrator.cli.parser import StringList, app
from lensloop.orchestrator.errors import InputError


@app.command(sort_key=3)
def status(store: str, /, *, json: bool = False) -> JsonResult:
    """Show one snapshot of a run, from its store alone.

    Args:
        store: The run's store.
        json: Print one JSON object.
    """
    snapshot = lensloop.status(store)
    if json:
        return snapshot
    print_status(snapshot)
    return None


@app.command(sort_key=5)
def check(store: str, /, *, json: bool = False) -> JsonResult:
    """Show the posterior's checks, and whether it is publishable.

    Args:
        store: The run's store.
        json: Print one JSON object.
    """
    from lensloop.learners.checks.verdict import format_verdict
    from lensloop.orchestrator.formatting.status_text import format_verdict_lines

    verdict = lensloop.check(store)
    if json:
        return verdict
    print("\n".join([*format_verdict(verdict), *format_verdict_lines(verdict["reasons"])]))
    return None


@app.command(sort_key=6)
def export(
    store: str,
    /,
    *,
    chain: Path | None = None,
    samples: int = 40_000,
    plot: Path | None = None,
    params: StringList = None,
    overlay: StringList = None,
) -> None:
    """Write the posterior as a GetDist chain, or as a plot.

    Args:
        store: The run's store.
        chain: The root of the files ROOT.txt, ROOT.paramnames and ROOT.ranges.
        samples: The chain's length; 40,000 by default.
        plot: Save the posterior's contours in this file.
        params: The parameters to plot.
        overlay: Chains or stores to draw with the posterior.
    """
    if not (chain or plot):
        raise InputError("give --chain ROOT, --plot FILE or both")
    if (params or overlay) and not plot:
        raise InputError("--params and --overlay apply to the plot; add --plot FILE, or remove them")
    result = lensloop.open(store)
    if plot:
        result.plot(plot, params, overlay=overlay or ())
    if chain:
        result.export(chain, samples)
    snapshot = result.status()
    if (state := snapshot["state"]) != "finished":
        print(f"lensloop: this is the latest round's posterior; the run's state is {state}", file=sys.stderr)
    elif not snapshot["publishable"]:
        print(f"lensloop: this posterior is not publishable; see `lensloop check {store}`", file=sys.stderr)


@app.command(sort_key=6.5)
def unblind(store: str, /) -> None:
    """Show a blind run's values from now on. The store records when, and by whom.

    Args:
        store: The run's store.
    """
    entry = lensloop.unblind(store)
    print(f"Unblinded by {entry['by']} in round {entry['round']}, on {time.ctime(entry['time'])}.")
    print_status(lensloop.status(store))


@app.command(sort_key=4)
def monitor(store: str, /, *, web: bool = False, port: int | None = None) -> None:
    """Watch a run live, from its store alone.

    Args:
        store: The run's store.
        web: Serve a page on loopback, and print its address with a token.
        port: The page's port. By default, any free one.
    """
    lensloop.monitor(store, web=web, port=port)


@app.command(sort_key=7)
def report(
    store: str,
    /,
    *,
    out: Path,
    figures: Path | None = None,
    params: StringList = None,
    overlay: StringList = None,
    tension: StringList = None,
    components: bool = False,
    burn_in: float | None = None,
) -> None:
    """Write a run as one self-contained page.

    Args:
        store: The run's store.
        out: The page, FILE.html.
        figures: A directory for each figure as PDF, and the table as LaTeX.
        params: The parameters to plot, and for the tension and the components.
        overlay: Chains or stores to draw with the posterior.
        tension: Chains or stores to draw, and to measure the tension with.
        components: Add the combinations of parameters that the posterior measures.
        burn_in: The fraction to drop from each Markov chain, such as 0.3. By default it is detected.
    """
    chains = {"overlay": overlay or (), "tension": tension or ()}
    lensloop.report(store, out, figures=figures, params=params, components=components, burn_in=burn_in, **chains)
    print(f"Wrote {out}" + (f", and the figures in {figures}" if figures else ""))
