"""The Slurm executor's decisions, against stand-ins for Slurm's commands. test_slurm_jobs.py uses Slurm itself."""

import contextlib
import dataclasses
import math
import os
import subprocess
import time

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.work_files import prepare_work_directory
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError, StopRequested
from lensloop.orchestrator.execution.batch_backend import row_tracker, slurm
from lensloop.orchestrator.execution.batch_backend.executor import SlurmExecutor
from lensloop.orchestrator.execution.batch_backend.files import RowRecord, parse_job_row, write_spec
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, WorkerReport
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from lensloop.storage.outcome import Outcome
from tests.support import cases

KEYS = '[simulator.slurm]\ntime = "1:00:00"\nnodes = 3\npoll_seconds = 0.1'
QUEUE_FULL = "QOSMaxSubmitJobPerUserLimit\nBatch job submission failed: Job violates accounting/QOS policy"
_SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >> calls.txt
for argument; do case $argument in --job-name=*) name=${argument#*=};; esac; done
if [ -e refusal ]; then cat refusal >&2; exit 1; fi
[ -z "$name" ] || echo "$name" >> names.txt
if [ -e no-reply ]; then echo "Socket timed out on send/recv operation" >&2; exit 1; fi
"""


class FakeSlurm:
    """A queue whose jobs never run. sbatch is a script, so that receipts are written as in a real run."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.states, self.list_count, self.is_down = directory, {}, 0, False
        directory.mkdir()
        (directory / "names.txt").touch()
        for name in ("sbatch", "squeue", "scancel"):
            (directory / name).write_text(_SBATCH if name == "sbatch" else "#!/bin/sh\nexit 1")
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(slurm, "list_jobs", self.list_jobs)
        monkeypatch.setattr(slurm, "cancel_jobs", lambda ids: self.states.update(dict.fromkeys(ids, "CANCELLED")))

    @property
    def names(self):
        return (self.directory / "names.txt").read_text().split()

    @property
    def rows(self):
        return list(map(parse_job_row, self.names))

    def list_jobs(self, prefix):
        self.list_count += 1
        if self.is_down:
            raise slurm.SchedulerError("Unable to contact slurm controller")
        states = {name: self.states.get(name, "PENDING") for name in self.names if name.startswith(prefix)}
        return {name: slurm.Job(name, state, 1200 * (state != "PENDING")) for name, state in states.items() if state}

    def wait_for_polls(self):
        expected_count = self.list_count + 3
        cases.wait_until(lambda: self.list_count >= expected_count, 30, 0.01)

    def wait_for_job(self, job_count):
        cases.wait_until(lambda: len(self.names) >= job_count, 30, 0.01)
        return self.names[job_count - 1]


@pytest.fixture
def fake(tmp_path, monkeypatch):
    return FakeSlurm(tmp_path / "slurm", monkeypatch)


@pytest.fixture
def work(tmp_path):
    work = WorkDirectory(tmp_path / "run.0123.work" / "0")
    work.create({})
    return work


@pytest.fixture
def start_executor(tmp_path, work, fake):
    spec = load_config(cases.write_case(tmp_path / "case", keys=KEYS)).simulator_spec
    spec.table["slurm"]["poll_seconds"] = 0.01

    @contextlib.contextmanager
    def start_executor(rows, max_jobs=2, **settings):
        executor = SlurmExecutor(dataclasses.replace(spec, table=spec.table | settings), work, max_jobs, False, int)
        executor.submit_requests([SimulationRequest(row, {"a": row}, 7) for row in rows], 0)
        executor.set_start_limit(math.inf)
        try:
            yield executor
        finally:
            executor.close(10)

    return start_executor


def write_report(work, row, summary=((1.0, 2.0, 3.0),), load_error=""):
    outcome = Outcome(row, summary and np.array(summary), finished=time.time(), message="" if summary else "crash")
    RowRecord.read(work, row).job_files.write_report(WorkerReport([outcome] * (not load_error), [], None, load_error))


def write_checkpoint(work, row, text):
    work.get_checkpoint_directory(row).mkdir(parents=True, exist_ok=True)
    (work.get_checkpoint_directory(row) / "state").write_text(text)


def wait_for_outcome(executor):
    return cases.wait_until(executor.collect_outcomes, 30, 0.01)[0]


def test_next_driver_adopts_jobs_and_results_within_job_limit(start_executor, fake, work):
    with start_executor([0, 1, 2]):
        fake.wait_for_job(2)
        fake.wait_for_polls()
    assert fake.rows == [0, 1]
    assert "--nodes=3 --ntasks=3 --cpus-per-task=1 --time=1:00:00" in (fake.directory / "calls.txt").read_text()
    write_report(work, 0)
    fake.states = {fake.names[0]: None, fake.names[1]: "RUNNING"}  # Slurm no longer lists the first.
    for _ in range(2):  # The first driver is killed before it commits the result.
        with start_executor([0, 1, 2]) as executor:
            assert wait_for_outcome(executor).summary.tolist() == [[1, 2, 3]]
            fake.wait_for_job(3)
            fake.wait_for_polls()
    assert (fake.rows, executor.activity.jobs, executor.activity.running_simulations[0].row) == ([0, 1, 2], (1, 1), 1)
    executor.acknowledge_rows([0])
    assert work.list_rows() == [1, 2]


@pytest.mark.parametrize("stage", ["before sbatch", "in sbatch, job created", "in sbatch, no job", "no reply"])
def test_interrupted_submission_gives_one_job(start_executor, fake, work, monkeypatch, stage):
    monkeypatch.setattr(row_tracker, "SETTLE_SECONDS", 0.05)
    if stage == "no reply":
        (fake.directory / "no-reply").touch()
    with start_executor([0]):
        fake.wait_for_job(1)
    receipt = RowRecord.read(work, 0).job_files.receipt
    if stage in ("before sbatch", "in sbatch, no job"):
        (fake.directory / "names.txt").write_text("")
    if stage != "no reply":
        receipt.unlink() if stage == "before sbatch" else receipt.write_text("")
    with start_executor([0]):
        fake.wait_for_job(1)
        time.sleep(0.1)
        fake.wait_for_polls()
    assert (fake.rows, RowRecord.read(work, 0).job_count) == ([0], 0)


def test_job_runs_fast_stage_of_whole_request(tmp_path, fake, work):
    config = cases.write_case(tmp_path, keys=f'summarise = "fast.py:summarise"\nfast_draws = 2\n{KEYS}')
    cases.replace_text(config, "c = 2.5", "c = { uniform = [0, 9], fast = true }")
    (tmp_path / "fast.py").write_text("def summarise(maps, params, seed): return [params['a'], params['c']]")
    spec = load_config(config).simulator_spec
    request = SimulationRequest(0, {"a": 0.5, "b": 0.0}, 7, fast_values=np.array([[1.0], [2.0]]), is_matched=True)
    tracker = row_tracker.RowTracker(work, spec, request)
    tracker.submit_job(write_spec(work, spec))
    subprocess.run(["sh", tracker.record.job_files.script], check=True)
    outcome = tracker.examine_job(None, has_success=False)
    assert (outcome.summary.tolist(), outcome.fast.tolist()) == ([[0.5, 1], [0.5, 2]], [[1], [2]])


def test_receipt_prevents_second_call_of_sbatch(fake, tmp_path):
    for _ in range(2):
        slurm.submit_job([], "lensloop-a-0-b", tmp_path / "job.sh", tmp_path / "log", tmp_path / "receipt")
    assert (fake.rows, slurm.read_receipt(tmp_path / "receipt").submission) == ([0], slurm.Submission.ACCEPTED)


def test_row_reruns_while_checkpoint_advances_and_then_twice(start_executor, fake, work):
    ends = [("TIMEOUT", "a"), ("PREEMPTED", "b"), ("NODE_FAIL", "c"), ("CANCELLED", "d")] + [("TIMEOUT", "d")] * 3
    with start_executor([0]) as executor:
        for index, (state, checkpoint) in enumerate(ends):
            name = fake.wait_for_job(index + 1)
            write_checkpoint(work, 0, checkpoint)
            write_report(work, 0, None)  # What a simulator returns when Slurm ends its job is no failure.
            fake.states[name] = state
        outcome = wait_for_outcome(executor)
    assert (len(fake.names), outcome.attempts, round(outcome.finished - outcome.started)) == (7, 7, 7 * 1200)
    assert "no progress in 3 jobs; the last reached its time limit" in outcome.message


@pytest.mark.parametrize(("checkpoints", "timeout"), [("", None), ("aa", None), ("abc", None), ("ab", 2000)])
def test_failed_simulation_reruns_only_after_progress(start_executor, fake, work, checkpoints, timeout):
    with start_executor([0], timeout=timeout) as executor:
        for index, checkpoint in enumerate(checkpoints or [None]):
            name = fake.wait_for_job(index + 1)
            if checkpoint:
                write_checkpoint(work, 0, checkpoint)
            write_report(work, 0, None)
            fake.states[name] = "COMPLETED"
        outcome = wait_for_outcome(executor)
    assert outcome.attempts == len(fake.names) == (len(checkpoints) or 1)
    assert ("simulator.timeout" if timeout else "crash") in outcome.message


def test_full_queue_and_outage_cost_no_attempt(start_executor, fake, work):
    (fake.directory / "refusal").write_text(QUEUE_FULL)
    with start_executor([0, 1]) as executor:
        fake.wait_for_polls()
        assert 1 <= (fake.directory / "calls.txt").read_text().count("\n") <= fake.list_count
        (fake.directory / "refusal").unlink()
        fake.wait_for_job(2)
        fake.is_down = True
        fake.wait_for_polls()
    assert (fake.rows, executor.error, RowRecord.read(work, 0).job_count) == ([0, 1], None, 0)


def test_load_error_stops_driver_and_fails_no_row(start_executor, fake, work):
    with start_executor([0, 1]) as executor:
        fake.wait_for_job(2)
        for row in (0, 1):
            write_report(work, row, load_error="no module gadget")
        fake.states = dict.fromkeys(fake.names, "COMPLETED")
        assert "no module gadget" in str(cases.wait_until(lambda: executor.error, 30, 0.01))
    with start_executor([0, 1]) as executor:
        fake.wait_for_job(4)
    assert (executor.error, executor.collect_outcomes()) == (None, [])


def test_jobs_that_cannot_start_stop_driver(start_executor, fake):
    with start_executor([0]) as executor:
        for job_count in (1, 2):
            fake.states[fake.wait_for_job(job_count)] = "FAILED"
        assert "simulator.work_directory" in str(cases.wait_until(lambda: executor.error, 30, 0.01))


def test_stop_cancels_jobs_without_counting_an_interruption(start_executor, fake, work):
    with start_executor([0]) as executor:
        name = fake.wait_for_job(1)
        work.stop_file.touch()
        assert isinstance(cases.wait_until(lambda: executor.error, 30, 0.01), StopRequested)
    assert fake.states == {name: "CANCELLED"}
    work.create({})
    with start_executor([0]):
        fake.wait_for_job(2)
    assert RowRecord.read(work, 0).retry.stalled_count == 0


@pytest.mark.parametrize(
    ("old", "new", "same_simulator", "keeps_job", "keeps_checkpoint"),
    [
        ("nodes = 3", "nodes = 4", False, True, True),
        ("python =", "environment = { GRID = 512 }\npython =", True, True, True),
        ("python =", "environment = { GRID = 512 }\npython =", False, False, False),
        ("python =", 'summarise = "simulator.py:simulate"\npython =', False, False, True),
    ],
)
def test_changed_simulator_inherits_no_job_or_checkpoint(
    tmp_path, fake, stub_learner, old, new, same_simulator, keeps_job, keeps_checkpoint
):
    def submit_first_row(campaign):
        work = prepare_work_directory(campaign, same_simulator=same_simulator)
        executor = SlurmExecutor(campaign.inputs.simulator_spec, work, 2, False, int)
        executor.submit_requests([SimulationRequest(0, {}, 1)], 0)
        executor.set_start_limit(1)
        fake.wait_for_polls()
        executor.close(10)
        return work

    config = cases.write_case(tmp_path, keys=KEYS)
    with contextlib.closing(Campaign.create(tmp_path / "run.zarr", load_config(config))) as campaign:
        campaign._writer.add_round({}, {}, 0, np.zeros((1, 2)), np.array([1]), 0)
        write_checkpoint(submit_first_row(campaign), 0, "a")
        cases.replace_text(config, old, new)
        campaign.apply_config(load_config(config), same_simulator=same_simulator)
        work = submit_first_row(campaign)
    assert fake.states == ({} if keeps_job else {fake.names[0]: "CANCELLED"})
    assert (len(fake.names), bool(work.compute_checkpoint_digest(0))) == (2 - keeps_job, keeps_checkpoint)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nodes = 3", 'partition = "typo"', "Slurm refused the job: invalid partition"),
        ('"1:00:00"', '"12:00"', "HOURS:MM:SS"),
        ("nodes = 3", "nodes = 3\nranks = 2", "at least nodes = 3"),
        ("nodes = 3", 'options = ["--array=1-4"]', "lensloop controls --array"),
        ("nodes = 3", 'options = ["-C gpu"]', "no long option"),
    ],
)
def test_invalid_job_is_refused_before_store_exists(tmp_path, fake, old, new, message):
    (fake.directory / "refusal").write_text("invalid partition specified: typo")
    with pytest.raises(InputError, match=message):
        lensloop.run(cases.write_case(tmp_path, keys=KEYS.replace(old, new)), tmp_path / "run.zarr")
    assert not (tmp_path / "run.zarr").exists()
