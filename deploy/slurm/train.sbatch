#!/bin/bash
# Traces a training job, and has it resume after the time limit or a preemption:
#   sbatch train.sbatch python train.py /shared/run1 /nvme/ckpt
# Add your site's --partition, --gpus-per-node and --ntasks-per-node: one task for each GPU.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm may send it up to a minute early, but not late. The Checkpointer's `grace` must fit in it.
#SBATCH --signal=USR1@180

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000)) WORLD_SIZE=$SLURM_NTASKS

# One task for each rank, and no torchrun: Slurm signals every process of the step, and SIGUSR1 would end torchrun.
# All tasks and all attempts record to iostall-$SLURM_JOB_ID.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec iostall run -- "$@"' rank "$@"
code=$?

# The training exits with 75 once it has saved and drained after the signal.
if [ "$code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
