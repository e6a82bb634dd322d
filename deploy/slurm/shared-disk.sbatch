#!/bin/bash
# For a run directory that every node sees. One ckptsync covers it, and the command runs as the job's tasks.
#
#   sbatch --nodes=2 --ntasks-per-node=8 shared-disk.sbatch /lustre/llm s3://bucket/llm python train.py
#
#SBATCH --nodes=1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=${1:?give RUN_DIR DEST CMD...} dest=${2:?give RUN_DIR DEST CMD...}
shift 2

# B: sends the warning to this process alone, so ckptsync must take the shell's place. srun passes it to the tasks.
exec ckptsync run "$run_dir" "$dest" --requeue --grace 4m --drain-timeout 4m -- srun "$@"
