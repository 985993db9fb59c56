"""Submit a job to two nodes in two network namespaces, kill a node and then the driver, and resume. It needs root.

python -m benchmarks.reliability.two_nodes
"""

from tests.support import hosts
from tests.support.faults import trials


def main() -> None:
    with hosts.make_short_directory() as directory:
        interrupted, uninterrupted, _ = trials.run_two_node_trial(directory, {})
    for name, contents in (("interrupted", interrupted), ("uninterrupted", uninterrupted)):
        print(f"{name}: {len(contents['rows'])} rows, {len(contents['rounds'])} rounds, {contents['posteriors'][-1]}")
    if interrupted != uninterrupted:
        raise SystemExit("The two runs differ.")
    print("Every row and every round's posterior are equal.")


if __name__ == "__main__":
    main()
