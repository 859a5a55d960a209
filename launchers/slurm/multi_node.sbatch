#!/bin/bash
# Trains on several nodes, with one task for each GPU.
# Shortly before the time limit, the job saves a checkpoint and requeues itself. It then resumes from that checkpoint.
#
#   sbatch THIS_FILE --config run.yaml [key=value ...]
#   scancel --signal=USR1 JOB_ID    # Save a checkpoint now, and resume in a new allocation.
#
#SBATCH --job-name=ulysft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8  # This must equal the number of GPUs on each node.
#SBATCH --cpus-per-task=8  # The CPU cores for each GPU. An offloaded optimizer runs on them.
#SBATCH --mem=0  # The host memory of each node. 0 requests all of it.
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@900  # Save and stop this many seconds before the time limit. Allow for a step and a save.
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
##SBATCH --partition=NAME
##SBATCH --account=NAME

# Load modules and set variables here.

WORK_DIR=.  # Relative paths in the settings are resolved from this directory.
PYTHON=python  # The interpreter of the environment in which ulysft is installed.
COMMAND=(train)
INTERFACE=  # The network interface that connects the nodes, such as ib0. `ulysft doctor` lists the interfaces.
LOCAL_CACHE=  # A folder on each node's local disk for compiled code. If this is empty, ulysft chooses a folder.

cd "$WORK_DIR" || exit 2

# The ranks connect to each other through the first node. Jobs that share a node need different ports.
address() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'; }
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${MASTER_ADDR:-$(address "${nodes[0]}")}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

if [[ $INTERFACE ]]; then
    export NCCL_SOCKET_IFNAME=$INTERFACE GLOO_SOCKET_IFNAME=$INTERFACE
elif [[ ! $GLOO_SOCKET_IFNAME ]]; then
    # NCCL finds the right interface by itself. Gloo uses the host name, which often resolves to the loopback address.
    # So Gloo is told to use the interface that leads to the last node.
    read -r peer _ < <(getent ahosts "$(address "${nodes[-1]}")")
    device=$(ip -oneline route get "$peer" 2>/dev/null | sed -n 's/.* dev \([^ ]*\).*/\1/p')
    [[ $device ]] && export GLOO_SOCKET_IFNAME=$device
fi

[[ $LOCAL_CACHE ]] && export TORCH_EXTENSIONS_DIR=$LOCAL_CACHE/torch_extensions TRITON_CACHE_DIR=$LOCAL_CACHE/triton \
    FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=$LOCAL_CACHE/flash_attention
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1} PYTHONUNBUFFERED=1
unset RANK WORLD_SIZE  # If a different launcher has left these set, they would override SLURM's ranks.

# The ranks handle these signals by saving a checkpoint. This shell must survive them, to read the ranks' exit status.
trap : USR1
trap 'state=ENDING' TERM
state=RUNNING
# block:block fills each node, and each CPU socket within it, with consecutive ranks. That keeps a sequence-parallel
# group within one node, and each rank close to its GPU.
srun --cpus-per-task="$OMP_NUM_THREADS" --distribution=block:block --kill-on-bad-exit=1 \
    "$PYTHON" -m ulysft "${COMMAND[@]}" "$@"
status=$?

# Exit status 75 means that the run has saved a checkpoint and has not finished, so the job is requeued.
# A job that was canceled is no longer in the state RUNNING, and is not requeued.
((status == 75)) || exit $status
if ! listed=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%A %T'); then
    echo "squeue failed. Judging by the signals that it has received, job $SLURM_JOB_ID is $state."
    listed="$SLURM_JOB_ID $state"
fi
if [[ $listed == *"$SLURM_JOB_ID RUNNING"* ]]; then
    echo "Requeueing job $SLURM_JOB_ID, which will resume from its last checkpoint."
    scontrol requeue "$SLURM_JOB_ID" || echo "SLURM refused to requeue the job. Submit this script again to resume."
else
    echo "Job $SLURM_JOB_ID has saved a checkpoint, but is not requeued. Submit this script again to resume."
fi
exit $status
