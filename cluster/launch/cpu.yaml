# Hosts without GPUs or Docker. Each needs Python 3.11 with venv, make and rsync.
# Put in your own addresses and user. Then, from the root of a checkout:
#   specfleet cluster authorize cluster/launch/cpu.yaml
#   ray up -y cluster/launch/cpu.yaml
# `specfleet cluster write` makes such a file from a list of hosts. See docs/cluster.md.
cluster_name: specfleet
provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips:
  - 10.0.0.2
metadata:
  hosts:
    10.0.0.1:
      accelerator: cpu
    10.0.0.2:
      accelerator: cpu
  allow_public_addresses: false
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/specfleet/cpu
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
setup_commands:
- make -C ~/.specfleet/source install VENV=~/.specfleet/venv
- ~/.specfleet/venv/bin/specfleet cluster prepare
head_start_ray_commands:
- specfleet cluster node -- ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
- specfleet cluster launch cpu-tiny
worker_start_ray_commands:
- specfleet cluster node -- ray start --address=$RAY_HEAD_IP:6379
