#!/usr/bin/env bash
#SBATCH -J "chat model" -N 2 --ntasks-per-node 1  # the launcher starts the ranks
#SBATCH --gres=gpu:a100:4,nvme:100
#SBATCH -c16
#SBATCH --mem=64000
#SBATCH -t 1-12
#SBATCH -o logs/%x-%j.out
#SBATCH --exclusive
#SBATCH --mail-type=END,FAIL

set -euxo pipefail
module load cuda/12.4
source ~/miniconda3/etc/profile.d/conda.sh
conda activate chat
#SBATCH --qos=late

GPUS_PER_NODE=4
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$(expr 10000 + $(echo -n $SLURM_JOBID | tail -c 4))
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

export LAUNCHER="accelerate launch \
    --num_machines $SLURM_NNODES \
    --num_processes $((SLURM_NNODES * GPUS_PER_NODE)) \
    --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT \
    --machine_rank \$SLURM_PROCID \
    "
export CMD="$LAUNCHER train.py --output_dir out --note 'two words' --resume_from_checkpoint last"
SRUN_ARGS="--wait=60 --kill-on-bad-exit=1 --cpu-bind none"

srun $SRUN_ARGS --jobid $SLURM_JOB_ID bash -c "$CMD" 2>&1 | tee -a train.log
echo "END $(date)"
