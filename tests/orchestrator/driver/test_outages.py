"""Short versions of benchmarks/reliability/outages.py, on SeaweedFS."""

from tests.support.faults import outage_trials


def test_run_survives_s3_faults_and_learner_kills(s3, tmp_path):
    result = outage_trials.run_s3_trial(s3, tmp_path, 24, simulation_seconds=0.1, delay_seconds=3)
    assert result.fault_counts.total() > result.fault_counts["none"]
    assert result.stderr.count("restarting it") == result.learner_kill_count > 0


def test_page_follows_s3_run_from_another_host_and_shows_dead_driver(s3, tmp_path, require_program):
    require_program("chromium")
    delays, _ = outage_trials.run_remote_page_trial(s3, tmp_path, [2, 5])
    assert len(delays) == 1
