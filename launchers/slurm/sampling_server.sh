# A vLLM server samples for the run, in a job step of its own. `ulysft slurm --server-gpus` adds this part to a template.
SERVER_COMMAND=()
SERVER_RESOURCES=()  # The options of srun that give the server its share of the job.
TRAINER_RESOURCES=()
SERVER_PORT=${SERVER_PORT:-$((10000 + SLURM_JOB_ID % 10000))}

if ((SLURM_JOB_NUM_NODES == 1)); then
    server_host=127.0.0.1
else
    server_host=$(address "${nodes[-1]}")
    SERVER_RESOURCES+=(--nodelist="${nodes[-1]}")
    TRAINER_RESOURCES+=(--exclude="${nodes[-1]}")
fi
# Every request must carry this key. It is passed in the environment, since other users can see command lines.
VLLM_API_KEY=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export VLLM_API_KEY
set -- "sampling.server=http://$server_host:$SERVER_PORT" "$@"

# The supervisor restarts the server if it dies. SLURM ends both when this script exits or the job is requeued.
(
    trap '' USR1
    srun "${SERVER_RESOURCES[@]}" "$PYTHON" -m ulysft.cluster.server_supervisor "$server_host" "$SERVER_PORT" \
        "${SERVER_COMMAND[@]}" && exit
    if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
        echo "error: The sampling server has failed, so job $SLURM_JOB_ID is canceled." >&2
        scancel "$SLURM_JOB_ID"
    fi
) &
