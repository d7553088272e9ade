#!/bin/bash
#SBATCH --ntasks=16
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --mem=0
#SBATCH --time=0-02:00:00
#SBATCH --signal=SIGUSR1@90

train() {
    time srun python3 main.py fit --trainer.num_nodes=$SLURM_JOB_NUM_NODES --seed $SEED --tags '[a, "b"]' ''
}

SEED=7
export WORLD_SIZE=$SLURM_NTASKS PYTHONFAULTHANDLER=1
train
