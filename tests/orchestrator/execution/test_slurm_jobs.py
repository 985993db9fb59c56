"""The MPI example under Slurm itself. benchmarks/reliability/slurm_jobs.py is the long version."""

import numpy as np

from lensloop.storage.reader import Store
from tests.support import cases, hosts
from tests.support.faults import slurm_trial


def test_mpi_job_survives_driver_kill_and_cancellation_until_stop(tmp_path, require_program):
    require_program("root", "munged", "slurmctld", "slurmd", "sbatch", "mpicc")
    directory, store = tmp_path / "case 1%j", tmp_path / "case 1%j" / "run.zarr"
    # The check of the request takes the first job id.
    setup = "case $SLURM_JOB_ID in 2) export STEP_SECONDS=2;; 4) export STEP_SECONDS=60;; esac"
    config = slurm_trial.write_mpi_case(directory, 24, setup, max_jobs=1)
    cases.replace_text(config, "mock = { omega_m = 0.3, sigma_8 = 0.8 }", 'vector = "observed.txt"')
    np.savetxt(directory / "observed.txt", np.zeros(4))
    with hosts.start_slurm_host(cases.STUB_LEARNER_ENVIRONMENT) as shell:
        with shell.start("run", config, "--store", store) as driver:
            cases.wait_until(lambda: slurm_trial.read_step_log(directory) or driver.poll() is not None)
            assert driver.poll() is None, driver.stderr.read()
        cases.wait_until(lambda: len(slurm_trial.read_step_log(directory)) > 1)  # It saves a step without a driver.
        shell.execute("scancel", 2)
        with shell.start("resume", store) as driver:
            cases.wait_until(lambda: cases.count_finished_rows(store) or driver.poll() is not None, interval=0.3)
            cases.wait_until(lambda: slurm_trial.list_running_jobs(shell) == ["4"], 60, 0.3)
            shell("stop", store)
            assert driver.wait(60) == 143, driver.stderr.read()
        cases.wait_until(lambda: len(slurm_trial.read_job_log(shell)) == 3, 60, 0.3)
        jobs, steps, result = slurm_trial.read_job_log(shell), slurm_trial.read_step_log(directory), Store(store)

        (omega_m, sigma_8), seed = result.column("theta")[0], result.column("seed")[0]
        fields = {"omega_m": omega_m, "sigma_8": sigma_8, "seed": seed, "checkpoint": tmp_path}
        (tmp_path / "p.ini").write_text((directory / "params.ini").read_text().format(**fields, output=tmp_path / "x"))
        shell.execute("srun", "--mpi=pmi2", "--nodes=2", directory / "modes", tmp_path / "p.ini")

    assert [(job.row, job.state) for job in jobs] == [(0, "CANCELLED"), (0, "COMPLETED"), (1, "CANCELLED")]
    assert {ranks for *_, ranks in steps} == {2}
    assert (slurm_trial.count_repeated_steps(steps), slurm_trial.count_duplicate_jobs(jobs)) == (0, 0)
    assert slurm_trial.count_repeated_steps(steps + steps[:1]) and slurm_trial.count_duplicate_jobs(jobs + jobs[1:2])
    assert result.summaries(0, 1)[0][0, 0].tolist() == np.loadtxt(tmp_path / "x").tolist()
    assert (result.column("attempts")[0], result.heartbeat()["state"]) == (2, "interrupted")
    assert [path.name for path in directory.glob("run.zarr.*.work/0/*/")] == ["1"]
