#!/bin/bash -l
#SBATCH -p gpu
#SBATCH -n 4
#SBATCH -N 1
#SBATCH --cpus-per-task=4
#SBATCH -G 4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=90

. .venv/bin/activate
python data/prepare.py
NCCL_DEBUG=WARN torchrun --standalone --nproc_per_node=$SLURM_NTASKS train.py config/gpt2.py --out_dir=~/out --name=a\ b
