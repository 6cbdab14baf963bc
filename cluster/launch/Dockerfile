# specfleet on vLLM's ROCm image. From a checkout: docker build -f cluster/launch/Dockerfile -t specfleet:rocm .
# It has not been built or run by this project.
ARG BASE=vllm/vllm-openai-rocm:v0.32.0@sha256:14f6a575e1fb0a580b0f633c09e06f648709d60405b85f6a7ff3f80d49f39905
FROM ${BASE}

# Ray's launcher copies files in with rsync, and the head reaches the workers with ssh. KubeRay probes with wget.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/specfleet
COPY pyproject.toml cpu.lock README.md LICENSE ./
COPY autoscale autoscale
COPY cluster cluster
COPY configs configs
COPY serve serve

# Ray and the rest take the versions that the tests run with. vLLM and torch stay the image's own.
RUN grep -oE '^[a-z0-9._-]+==[^ ]+' cpu.lock > pins.txt \
    && python3 -m pip install --no-cache-dir --constraint pins.txt . transformers

# A broken installation fails here, and not on a GPU host. It runs elsewhere, so that it imports what pip installed.
# KubeRay needs the name `python`.
RUN { command -v python || ln -s "$(command -v python3)" /usr/local/bin/python; } && cd / && python -m cluster.launch.image_check

# Under /root/.cache, which is kept on the host, with vLLM's own compile cache and the weights.
ENV TRITON_CACHE_DIR=/root/.cache/triton TORCH_EXTENSIONS_DIR=/root/.cache/torch_extensions
WORKDIR /root
# The launcher runs `bash`, which the base image would hand to `vllm serve`.
ENTRYPOINT []
CMD ["bash"]
