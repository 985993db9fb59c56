#!/bin/bash
# Starts Ray on every node of the allocation, and runs lensloop on it:
#   sbatch slurm.sbatch run.toml run.zarr
# Shortly before its time limit the job requeues itself, and each later start resumes the store.
# lensloop must be on PATH, and the store on a file system that every node has, or on S3.
#SBATCH --job-name=lensloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
config=${1:?name a config} store=${2:?name a store}

# Each allocation has a token of its own, which srun hands to the other nodes.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN
trap 'kill ${head:-} ${others:-} 2>/dev/null || true' EXIT

# A node prints one line when it is ready. The head's ends in its address.
host=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
exec 3< <(exec lensloop node --host "$host" --port 0 --jobs-port 0 --cpus "$SLURM_CPUS_ON_NODE")
head=$!
read -r line <&3
address=${line##* }

# The run waits for all nodes, since its batches are sized for the workers that it starts with.
count=$((SLURM_JOB_NUM_NODES - 1))
if ((count)); then
    exec 4< <(exec srun --nodes="$count" --ntasks="$count" --exclude="$SLURMD_NODENAME" --no-kill --wait=0 \
        --kill-on-bad-exit=0 --unbuffered bash -c 'exec lensloop node --join "$0" --cpus "$SLURM_CPUS_ON_NODE"' "$address")
    others=$!
    for _ in $(seq "$count"); do read -r -t 300 line <&4 || break; done
fi

lensloop run "$config" --store "$store" --address "$address" --resume &
driver=$!
trap 'kill "$driver"; wait "$driver" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"
