"""The undocumented environment variables that specfleet sets for Ray's processes."""

CONTROLLER = {
    "RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY": "1",  # The strategy that `controller` patches.
    "RAY_SERVE_NODE_COMPACTION_DELAY_S": "1e12",  # Emptying a host that stays on would only reload weights.
}
REPLICA = {
    # Passing a frame to another thread costs more than processing it.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # A request, or an answer that is not streamed, is one message. The default limit is 4 MB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
}
# ROCm images for Ray often set these to 1, and then every replica on a host would use its first GPUs.
GPU_MASKING = {
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",
}

# Ray reports even that reporting is off, unless it has nowhere to report to.
NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
# Engines inherit a worker's niceness. At Ray's 15, every other process would run before them.
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}

# A replica's ranks share a host, and their ports have no token.
LOCAL_COLLECTIVES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# Despite its name, this keeps Ray on loopback on Linux too.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# An idle Ray polls with an eighth of a core. On a CPU, each poll also stalls all of the engine's threads.
LESS_POLLING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}

# With a list of hosts, the default autoscaler starts no worker.
AUTOSCALER_V1 = {"RAY_enable_autoscaler_v2": "0"}
SURVIVE_OUTAGES = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 86_400),  # Workers serve this long without their head.
    "AUTOSCALER_NODE_START_WAIT_S": str(365 * 86_400),  # A worker that it gives up on is never tried again.
}
# `ray up` sets these for the command that starts a node. The engines must not inherit them.
SET_BY_LAUNCHER = ("OMP_NUM_THREADS", "PYTHONWARNINGS", "RAY_CLOUD_INSTANCE_ID", "RAY_NODE_TYPE_NAME")


def head_state_in(folder: str) -> dict[str, str]:
    """Has the head keep the cluster's state on disk, so that it can restart without losing the fleet."""
    return {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": folder}


def calling_at_start(function: str) -> dict[str, str]:
    """Has an actor's process call a function first. Ray's public setup hook is only for whole jobs."""
    return {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": function}
