#!/bin/bash
# Four nodes, one launcher each.

#SBATCH --job-name=llama_small
#SBATCH --ntasks=4
#SBATCH --nodes=4
#SBATCH --gpus-per-task=8
#SBATCH --cpus-per-task=96
#SBATCH --partition=train
##SBATCH --qos=urgent

hosts=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
host_list=($hosts)
first=${host_list[0]}
first_ip=$(srun --nodes=1 --ntasks=1 -w "$first" hostname --ip-address)
echo "rendezvous at $first_ip"

export LOGLEVEL=INFO
export LD_LIBRARY_PATH=/opt/efa/lib:$LD_LIBRARY_PATH
export NCCL_SOCKET_IFNAME="eth0,en"
RECIPE=${RECIPE:-"./configs/small model.toml"}

srun torchrun --nnodes 4 --nproc_per_node 8 --rdzv_id $SLURM_JOB_ID --rdzv_backend c10d \
    --rdzv_endpoint "$first_ip:29500" -m titan.train --job.config_file "${RECIPE}" "$@"
