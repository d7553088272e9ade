#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH --time=04:00:00 --account=lab
#SBATCH --signal=B:USR1@300
#SBATCH --requeue

again() {
    echo "out of time"
    scontrol requeue $SLURM_JOB_ID
}
trap again USR1

cd "$SLURM_SUBMIT_DIR" || exit 1
export CUDA_DEVICE_MAX_CONNECTIONS=1
SIZE=small
OUT=$SCRATCH/gpt/$SIZE.$SLURM_NNODES
STAMP=`date +%Y`
mkdir -p "$OUT"
cat > "$OUT/ds.json" <<EOF
{"train_batch_size": 8, "note": "it's $SIZE"}
EOF

MODEL=(
    --num-layers 12  # the small one
    --split "98, 2, 0"
)
DATA=(--data-path $SCRATCH/text)
if [ -f "$OUT/latest.txt" ]; then
    DATA+=(--load "$OUT")
fi
case $SIZE in
    small|tiny) RATE=6e-4 ;;
    *) RATE=1e-4 ;;
esac

srun -l --mpi=pmix python -u pretrain_gpt.py "${MODEL[@]}" "${DATA[@]}" --lr $RATE \
    --save "$OUT" --tag ${STAMP}_$(echo once) --shards part-{0..2}.tar > "$OUT/log" 2>&1 &
wait
