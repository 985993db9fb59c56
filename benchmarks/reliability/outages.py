"""Run under storage faults with a learner that is killed in each round, or follow a run on S3 from another host.

    python -m benchmarks.reliability.outages {s3,disk,page} [--budget 128] [--workers 4]

It fails if a simulation is lost, changed or run twice, or if the page does not follow. It needs root.
"""

import argparse

from tests.support import cases, hosts
from tests.support.faults import outage_trials

DISK_FULL_SECONDS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial", choices=["s3", "disk", "page"])
    parser.add_argument("--budget", type=int, default=128)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    with hosts.make_short_directory() as directory:
        if options.trial == "disk":
            result = outage_trials.run_full_disk_trial(directory, options.budget, DISK_FULL_SECONDS, options.workers)
        else:
            # The stub learner's rounds have no posterior arrays for the page to draw.
            with hosts.start_s3_host({} if options.trial == "page" else cases.STUB_LEARNER_ENVIRONMENT) as host:
                if options.trial == "page":
                    delays, death_delay = outage_trials.run_remote_page_trial(host, directory, [2, 3, 4, 15, 17, 18])
                    print("Seconds until the page showed each step:", *(f"{delay:.1f}" for delay in delays))
                    print(f"It showed the dead driver after {death_delay:.1f} s.")
                    return
                result = outage_trials.run_s3_trial(host, directory, options.budget, options.workers)
    print(result.stderr)
    print(
        f"All {result.row_count} rows ran once and are stored, with {result.learner_kill_count} kills of the learner."
    )
    if result.fault_counts:
        print(f"{result.fault_counts.total()} requests, with these faults: {dict(result.fault_counts)}")


if __name__ == "__main__":
    main()
