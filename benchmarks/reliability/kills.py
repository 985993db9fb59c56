"""Kill a driver with SIGKILL at random moments, resume it each time, and compare the end with an uninterrupted run.

    python -m benchmarks.reliability.kills [--s3] [--kills 100] [--real-learner] [--local-ray] [--writer-only]

It fails if a finished simulation is lost, changed, doubled or run again, or if any round differs. --s3 needs root.
"""

import argparse
import contextlib
import random

from tests.support import cases, hosts
from tests.support.faults import trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--budget", type=int, default=6000)
    parser.add_argument("--max-delay", type=float, default=0.5, help="seconds by which a kill may follow a call")
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--real-learner", action="store_true")
    parser.add_argument("--local-ray", action="store_true", help="each driver starts its own Ray")
    parser.add_argument("--writer-only", action="store_true", help="kill a process that only commits")
    options = parser.parse_args()
    environment = hosts.make_token_environment() | ({} if options.real_learner else cases.STUB_LEARNER_ENVIRONMENT)
    with hosts.make_short_directory() as directory, contextlib.ExitStack() as stack:
        shell = stack.enter_context(hosts.start_s3_host(environment)) if options.s3 else cases.Shell(environment)
        store_root, rng, address_options = "s3://runs" if options.s3 else directory, random.Random(0), []
        if options.writer_only:
            row_count = trials.run_writer_kill_trial(shell, f"{store_root}/run.zarr", options.kills, rng)
            print(f"{options.kills} kills lost or changed none of {row_count} rows.")
            return
        if not options.local_ray:
            address_options = [
                "--address",
                stack.enter_context(hosts.start_ray_node(shell, "--port", 0, "--jobs-port", 0, "--cpus", 4))[1],
            ]
        result = trials.run_kill_trial(
            shell,
            directory,
            store_root,
            address_options,
            options.kills,
            rng,
            options.budget,
            max_delay=options.max_delay,
        )
    print(f"{result.kill_count} kills, with these rows finished: {result.rows_at_kills}")
    print(f"All {result.row_count} rows and every round equal the uninterrupted run's.")
    print(f"{result.repeated_call_count} calls that had not been committed ran again.")


if __name__ == "__main__":
    main()
