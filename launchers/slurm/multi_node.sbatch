#!/bin/bash
# Trains on several nodes, one task for each GPU. Near the time limit it saves and puts itself back in the queue.
#
#   sbatch THIS_FILE --config run.yaml [key=value ...]
#   scancel --signal=USR1 JOB     save now, and resume in a new allocation
#
#SBATCH --job-name=ulysft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8  # one for each GPU
#SBATCH --cpus-per-task=8  # the offloaded optimizer runs on these
#SBATCH --mem=0  # 0 is all of the node's memory
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@900  # seconds before the limit; more than a step and a save take
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
##SBATCH --partition=NAME
##SBATCH --account=NAME

# Load modules and set variables here.

WORK_DIR=.  # relative paths in the settings start here
PYTHON=python  # that of the environment where ulysft is installed
COMMAND=(train)
INTERFACE=  # the network between the nodes, such as ib0 or eth0; `ulysft doctor` lists them
LOCAL_CACHE=  # a folder on each node's own disk for compiled code; if empty, ulysft finds one

cd "$WORK_DIR" || exit 2

address() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'; }
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${MASTER_ADDR:-$(address "${nodes[0]}")}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}  # jobs that share a node need different ports

if [[ $INTERFACE ]]; then
    export NCCL_SOCKET_IFNAME=$INTERFACE GLOO_SOCKET_IFNAME=$INTERFACE
elif [[ ! $GLOO_SOCKET_IFNAME ]]; then
    # NCCL chooses well alone. Gloo goes by the host name, which often means loopback: give it the way to the last node.
    read -r peer _ < <(getent ahosts "$(address "${nodes[-1]}")")
    device=$(ip -oneline route get "$peer" 2>/dev/null | sed -n 's/.* dev \([^ ]*\).*/\1/p')
    [[ $device ]] && export GLOO_SOCKET_IFNAME=$device
fi

[[ $LOCAL_CACHE ]] && export TORCH_EXTENSIONS_DIR=$LOCAL_CACHE/torch_extensions TRITON_CACHE_DIR=$LOCAL_CACHE/triton \
    FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=$LOCAL_CACHE/flash_attention
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1} PYTHONUNBUFFERED=1
unset RANK WORLD_SIZE  # left by another launcher, they would override SLURM's numbers

# These signals are for the ranks; this shell stays to see how they end.
trap : USR1
trap 'state=ENDING' TERM
state=RUNNING
# Consecutive ranks fill a node, and in it a socket: a sequence-parallel group stays in one node, and a rank near its GPU.
srun --cpus-per-task="$OMP_NUM_THREADS" --distribution=block:block --kill-on-bad-exit=1 \
    "$PYTHON" -m ulysft "${COMMAND[@]}" "$@"
status=$?

# 75 means saved and not finished. A job that was cancelled is no longer RUNNING, and stays out of the queue.
((status == 75)) || exit $status
if ! listed=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %T'); then
    echo "squeue failed. Going by its signals, job $SLURM_JOB_ID is $state."
    listed="$SLURM_JOB_ID $state"
fi
if [[ $listed == *"$SLURM_JOB_ID RUNNING"* ]]; then
    echo "Requeueing job $SLURM_JOB_ID, which will resume from its last checkpoint."
    scontrol requeue "$SLURM_JOB_ID" || echo "SLURM refused. Submit this script again to resume."
else
    echo "Job $SLURM_JOB_ID has saved, and is not requeued. Submit this script again to resume."
fi
exit $status
