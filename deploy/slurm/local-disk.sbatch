#!/bin/bash
# For a run directory on each node's own disk. The command runs once on each node: a script, or torchrun.
#
#   sbatch --nodes=2 local-disk.sbatch /scratch/llm s3://bucket/llm python train.py --output /scratch/llm
#
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=${1:?give RUN_DIR DEST CMD...} dest=${2:?give RUN_DIR DEST CMD...}
shift 2

# On SIGTERM this shell must outlive the step, which is saving and uploading.
trap : TERM

# The first node to exit must not end the others: they may still be uploading.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 \
    ckptsync run "$run_dir" "$dest" --requeue --grace 4m --drain-timeout 4m -- "$@"
