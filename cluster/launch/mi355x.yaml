# MI355X hosts, with the ROCm image built on each.
# Put in your own addresses and user. Then, from the root of a checkout:
#   specfleet cluster authorize cluster/launch/mi355x.yaml
#   ray up -y cluster/launch/mi355x.yaml
# `specfleet cluster write` makes such a file from a list of hosts. See docs/cluster.md.
# It has not run on hardware.
cluster_name: specfleet
provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips:
  - 10.0.0.2
metadata:
  hosts:
    10.0.0.1:
      accelerator: MI355X
      gpus: 8
    10.0.0.2:
      accelerator: MI355X
      gpus: 8
  allow_public_addresses: false
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/specfleet/mi355x
auth_mode: token
file_mounts:
  ~/.specfleet/source/autoscale: autoscale
  ~/.specfleet/source/cluster: cluster
  ~/.specfleet/source/configs: configs
  ~/.specfleet/source/serve: serve
  ~/.specfleet/source/pyproject.toml: pyproject.toml
  ~/.specfleet/source/cpu.lock: cpu.lock
  ~/.specfleet/source/Makefile: Makefile
  ~/.specfleet/source/README.md: README.md
  ~/.specfleet/source/LICENSE: LICENSE
rsync_exclude:
- __pycache__
- '*.files/'
- '*.private/'
docker:
  image: specfleet:rocm
  container_name: specfleet
  pull_before_run: false
  disable_shm_size_detection: true
  disable_automatic_runtime_detection: true
  run_options:
  - $(test -e /dev/kfd && echo --device=/dev/kfd --device=/dev/dri --group-add=video)
  - --cap-add=SYS_PTRACE --security-opt seccomp=unconfined --ipc=host --init
  - --ulimit nofile=65536:65536
  - -v $HOME/.specfleet/state:/root/.specfleet/state
  - -v $HOME/.specfleet/cache:/root/.cache
  - -v $HOME/.specfleet/logs:/logs -e RAY_TMPDIR=/logs
  - -v ~/.cache/huggingface:/root/.cache/huggingface
initialization_commands:
- mkdir -p ~/.specfleet/state ~/.specfleet/cache ~/.specfleet/logs ~/.cache/huggingface
- chmod 700 ~/.specfleet /tmp/ray_tmp_mount/specfleet
- docker build -t specfleet:rocm -f /tmp/ray_tmp_mount/specfleet/~/.specfleet/source/cluster/launch/Dockerfile /tmp/ray_tmp_mount/specfleet/~/.specfleet/source
setup_commands:
- specfleet cluster prepare
head_start_ray_commands:
- specfleet cluster node -- ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
- specfleet cluster launch qwen3-8b
worker_start_ray_commands:
- specfleet cluster node -- ray start --address=$RAY_HEAD_IP:6379
