#!/usr/bin/env bash
# One rank for each GPU, requeued until the run is done:
#   sbatch --nodes=4 scripts/slurm.sbatch CONFIG.toml [--section.key=value ...]
# Options of sbatch override the lines below. job.dump_folder must be shared by the nodes.
#SBATCH --job-name=meshtrain
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks are asked to stop this many seconds before the time limit. It must cover a step and a save.
#SBATCH --signal=USR1@300

srun --kill-on-bad-exit=0 --wait=120 "${MESHTRAIN:-meshtrain}" train "$@" --checkpoint.enable
status=$?

# 138 is a stop on SIGUSR1, after saving, and 1 a failure while running, such as a lost node. A
# preempted job is requeued by Slurm itself, and a refused config (2) would be refused again.
if [ "$status" -eq 138 ] || { [ "$status" -eq 1 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-20}" ]; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
