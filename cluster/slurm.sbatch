#!/bin/bash
# Compiles a zoo on a Ray cluster that lasts as long as the job: sbatch cluster/slurm.sbatch zoo.toml [OPTION]...
# The arguments are those of `dawn compile`. Submit it with Dawn's environment active and DAWN_STORE set.
#
# The first component runs the head and the driver. Each of the others is a group of workers, with a line in `workers`.
#SBATCH --job-name=dawn --time=4:00:00 --requeue --open-mode=append
#SBATCH --partition=cpu --nodes=1 --ntasks-per-node=1 --cpus-per-task=2 --mem=8G
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=2 --ntasks-per-node=1 --cpus-per-task=16 --mem=64G --no-kill
#SBATCH hetjob
#SBATCH --partition=h100 --nodes=1 --ntasks-per-node=1 --cpus-per-task=8 --mem=64G --no-kill --gres=gpu:1
#SBATCH hetjob
#SBATCH --partition=mi250 --nodes=1 --ntasks-per-node=1 --cpus-per-task=8 --mem=64G --no-kill --gres=gpu:1
set -euo pipefail

# For each component after the first: the GPUs of a node, and its labels.
workers=(
    "0"
    "1 ray.io/accelerator-type=H100"
    "1 ray.io/accelerator-type=AMD-Instinct-MI250X-MI250"
)

: "${DAWN_STORE:?set it to a store that every node can reach}"
: "${1:?give the arguments of dawn compile}"
join_seconds=${JOIN_SECONDS:-300}
run=slurm-$SLURM_JOB_ID
# Not /tmp/ray, which may be another user's. Each node has a folder in it, in case the nodes share this one.
scratch=${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID

# The token travels in the environment, since every user of a node can read its command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head_ip=${HEAD_IP:-$(python -c 'import ray; print(ray.util.get_node_ip_address())')}
# Every port is a free one, since another job's Ray may be on the same node.
port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
address=$head_ip:$port
# Tasks pass digests, and by default Ray would set aside 30% of the node's memory for their results.
common=(--block --object-store-memory=268435456 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)

# The driver ends first, so that it can write its last snapshot, and the head last.
# All end by process id: Ray's own command for this kills by name, and would take other jobs' nodes too.
started=()
finish() {
    for ((index = ${#started[@]} - 1; index >= 0; index--)); do
        kill "${started[index]}" 2>/dev/null || true
        wait "${started[index]}" 2>/dev/null || true
    done
}
trap finish EXIT
trap 'exit 130' INT TERM

# In the background, since bash runs no trap until a command in the foreground has ended.
start() {
    "$@" &
    started+=($!)
}

# `ray start`, less the head's API server, which would ask the clouds' metadata addresses and post a usage report.
start python -m dawn_dist.scheduler.cluster.quiet_ray start --head --node-ip-address="$head_ip" --port="$port" \
    --num-cpus=0 --num-gpus=0 --temp-dir="$scratch/0" --include-dashboard=false "${common[@]}"

await_nodes() {
    timeout "$join_seconds" python - "$address" "${started[0]}" "$1" <<'PYTHON' && return
import os, socket, sys, time
import ray

address, head, count = sys.argv[1:]
host, _, port = address.rpartition(":")
while socket.socket().connect_ex((host, int(port))):
    if not os.path.exists(f"/proc/{head}"):
        sys.exit("Ray's head has ended.")
    time.sleep(0.2)
ray.init(address, logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(count):
    time.sleep(0.2)
PYTHON
    echo "Ray at $address did not reach $1 of its nodes within $join_seconds s." >&2
    exit 1
}

await_nodes 1
expected=1
for group in $(seq "${#workers[@]}"); do
    read -r gpus labels <<<"${workers[group - 1]}"
    nodes=SLURM_JOB_NUM_NODES_HET_GROUP_$group
    cpus=SLURM_CPUS_PER_TASK_HET_GROUP_$group
    megabytes=SLURM_MEM_PER_NODE_HET_GROUP_$group
    # Slurm names AMD's GPUs in ROCR_VISIBLE_DEVICES, which Ray refuses unless HIP's variable counts them too.
    # Left to itself, Ray would also offer all of a node's CPUs and memory, and not the job's share.
    # shellcheck disable=SC2016  # SLURM_PROCID is the task's.
    start srun --het-group="$group" --export=ALL --cpus-per-task="${!cpus}" --no-kill --kill-on-bad-exit=0 --wait=0 \
        env HIP_VISIBLE_DEVICES="$(seq -s, 0 $((gpus - 1)))" \
        sh -c 'exec "$@" --temp-dir="$0.$SLURM_PROCID"' "$scratch/$group" \
        ray start --address="$address" --num-cpus="${!cpus}" --num-gpus="$gpus" --memory=$((${!megabytes} << 20)) \
        --labels="$labels" "${common[@]}"
    expected=$((expected + ${!nodes}))
done
await_nodes "$expected"

# `dawn status` exits with 2 if the job was requeued before its run began.
found=2
if ((${SLURM_RESTART_COUNT:-0} > 0)); then
    dawn status "$run" >/dev/null && found=0 || found=$?
fi
if ((found == 2)); then
    start dawn compile "$@" --name "$run" --address "$address"
else
    start dawn resume "$run" --address "$address"
fi
wait $!
