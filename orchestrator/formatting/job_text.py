"""Format the jobs and node-hours of a run whose simulations are Slurm jobs."""

from lensloop.orchestrator.formatting.text import format_two_digits
from lensloop.orchestrator.state.batch_jobs import JobSummary


def format_needed_node_hours(jobs: JobSummary) -> str:
    """Format the node-hours that the run of `jobs` still needs; empty if none or unknown."""
    return f"about {format_two_digits(needed)} more needed" if (needed := jobs["node_hours_needed"]) else ""


def list_job_details(jobs: JobSummary) -> list[str]:
    """Return the job counts of `jobs`, if a driver reports them, and then their node-hours."""
    counts = [] if jobs["queued"] is None else [f"{jobs['running']:,} running, {jobs['queued']:,} queued"]
    spent = f"{format_two_digits(jobs['node_hours_spent'])} node-hours spent"
    return [*counts, ", ".join(filter(None, [spent, format_needed_node_hours(jobs)]))]
