"""Run each simulation as a Slurm job, which outlives the driver."""
