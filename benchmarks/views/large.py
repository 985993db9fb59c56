"""Time the views of a run with 100,000 simulations and 100 rounds, while its driver continues to commit.

    python -m benchmarks.views.large DIRECTORY [--parameters 2|10] [--simulations N]

The store is synthetic, and written by the store's own writer. Chromium is required. Each latency is also given in CPU
seconds, which depend little on the machine's load: the command's, and those of the page's main thread.
"""

import argparse
import os
import pty
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from tests.support.browser import launch_chromium, wait_until_drawn
from tests.support.cases import Shell
from tests.support.store_builder import TEN_PARAMETERS, StoreBuilder

ROUND_COUNT, SAMPLE_SECONDS = 100, 10

# Times a control's change until every chart in view is drawn and painted.
_TIME_CONTROL_SCRIPT = """([id, value, event]) => new Promise((done) => {
  const start = performance.now(), control = document.getElementById(id);
  new MutationObserver((_, observer) => {
    if (document.body.ariaBusy !== "false") return;
    observer.disconnect();
    requestAnimationFrame(() => done((performance.now() - start) / 1000));
  }).observe(document.body, { attributes: true });
  control.value = value;
  control.dispatchEvent(new Event(event));
})"""
# Times each poll, from its request until the charts are drawn.
_RECORD_REFRESHES_SCRIPT = """() => {
  const originalFetch = window.fetch;
  let start = null;
  Object.assign(window, { refreshes: [], polls: 0 });
  window.fetch = (...args) => (polls++, (start = performance.now()), originalFetch(...args));
  new MutationObserver(() => {
    if (!start || document.body.ariaBusy !== "false") return;
    refreshes.push((performance.now() - start) / 1000);
    start = null;
  }).observe(document.body, { attributes: true });
}"""


def get_failure_message(row):
    return f"halofit did not converge after {row} steps" if row % 50 == 0 else ""


def get_cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def get_browser_cpu_seconds():
    """Return the CPU seconds of all processes of the browser that this process started."""
    return sum(get_cpu_seconds(child) for child in psutil.Process().children(True) if "chrom" in child.name())


def measure_cpu_fraction(process, wait):
    before, start = get_cpu_seconds(process), time.monotonic()
    wait(SAMPLE_SECONDS)
    return f"{(get_cpu_seconds(process) - before) / (time.monotonic() - start):.1%} of a core"


def make_thread_clock(page):
    """Return a function that gives the CPU seconds of the main thread of `page`."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    return lambda: next(
        m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == "ThreadTime"
    )


def format_latencies(seconds):
    return f"median {np.median(seconds):.3f} s, longest {max(seconds):.3f} s of {len(seconds)}"


def benchmark_terminal(store):
    reader, writer = pty.openpty()
    start, output = time.monotonic(), b""
    with Shell({"TERM": "xterm"}).start("monitor", store, stdin=writer, stdout=writer) as process:
        while b"Error" not in output:
            output += os.read(reader, 2**16)
        elapsed = time.monotonic() - start
        print(f"terminal: first screen {elapsed:.2f} s after the command; CPU {get_cpu_seconds(process):.2f} s")
        drain = subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.DEVNULL)
        print("terminal:", measure_cpu_fraction(process, time.sleep))
        drain.kill()
        drain.wait()


def benchmark_web(store, browser):
    start = time.monotonic()
    with Shell().start("monitor", store, "--web") as process:
        address = process.stdout.readline().strip()
        elapsed = time.monotonic() - start
        print(f"page: address printed {elapsed:.2f} s after the command; CPU {get_cpu_seconds(process):.2f} s")
        before = get_cpu_seconds(process)
        page, clock = measure_first_paint("page", browser, address)
        print(f"page: the server's CPU until then {get_cpu_seconds(process) - before:.2f} s")
        page.evaluate(_RECORD_REFRESHES_SCRIPT)
        before = get_cpu_seconds(process) + clock()
        print("page: server", measure_cpu_fraction(process, lambda seconds: page.wait_for_timeout(1000 * seconds)))
        polls = page.evaluate("polls")
        cpu_seconds = (get_cpu_seconds(process) + clock() - before) / polls
        print(f"page: a refresh, {format_latencies(page.evaluate('refreshes'))}; CPU {cpu_seconds:.3f} s a poll")
        benchmark_slider("page", page, range(5, ROUND_COUNT, 15), lambda: get_cpu_seconds(process) + clock())
        page.close()


def measure_first_paint(name, browser, address):
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(120_000)
    clock = make_thread_clock(page)
    page.wait_for_timeout(2000)  # Excludes the start of the browser and the tab.
    before = get_browser_cpu_seconds()
    page.goto(address, wait_until="commit")
    drawn = wait_until_drawn(page).evaluate("performance.now()") / 1000
    cpu_seconds, browser_seconds = clock(), get_browser_cpu_seconds() - before
    painted = page.evaluate("performance.getEntriesByName('first-contentful-paint')[0].startTime") / 1000
    print(f"{name}: first paint {painted:.2f} s, and the charts in view {drawn:.2f} s; CPU {cpu_seconds:.2f} s")
    print(f"{name}: CPU of all the browser's processes until then {browser_seconds:.2f} s")
    return page, clock


def benchmark_slider(name, page, steps, clock):
    times, cpu_seconds = [], []
    for step in steps:
        before = clock()
        times.append(page.evaluate(_TIME_CONTROL_SCRIPT, ["round", step, "input"]))
        cpu_seconds.append(clock() - before)
        page.wait_for_timeout(600)
    print(f"{name}: a move of the slider, {format_latencies(times)}; CPU {np.median(cpu_seconds):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parameters", type=int, default=2)
    parser.add_argument("--simulations", type=int, default=100_000)
    options = parser.parse_args()
    directory, size = options.directory, options.simulations // ROUND_COUNT
    shutil.rmtree(directory / "large.zarr.config", ignore_errors=True)
    shutil.rmtree(store := directory / "large.zarr", ignore_errors=True)
    directory.mkdir(parents=True, exist_ok=True)
    with (
        StoreBuilder(store, TEN_PARAMETERS[: options.parameters], options.simulations, workers=256) as builder,
        launch_chromium() as browser,
    ):
        builder.run_batches([size] * (ROUND_COUNT - 1), get_message=get_failure_message).add_round(size)
        stop = threading.Event()

        def commit_rows():
            for pending_count in range(size - 1, 0, -max(size // 200, 1)):
                builder.finish_rows(pending_count, get_failure_message)
                builder.mark_running(builder.workers)
                if stop.wait(1):
                    return

        (driver := threading.Thread(target=commit_rows)).start()
        try:
            benchmark_terminal(store)
            benchmark_web(store, browser)
        finally:
            stop.set()
            driver.join()
        builder.finish_rows(get_message=get_failure_message)
        builder.add_round(0)
        before = sum(os.times()[2:4])
        seconds = Shell().time_command("report", store, "--out", out := directory / "large.html")
        cpu_seconds = sum(os.times()[2:4]) - before
        print(f"report: {out.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s; CPU {cpu_seconds:.1f} s")
        measure_first_paint("report", browser, out.absolute().as_uri())


if __name__ == "__main__":
    main()
