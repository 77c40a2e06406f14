# From the repository's root:  docker build -f cluster/Dockerfile -t gestures:0.1.0 .
# PyTorch's wheels bring their own CUDA libraries, so one image serves CPU and GPU nodes.
# For a smaller image without them, add:  --build-arg UV_TORCH_BACKEND=cpu
FROM python:3.14-slim-trixie

# KubeRay's probes call wget, and `ray up` calls rsync and ssh.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# There is no virtual environment, because `pip install --user` in aws.yaml would fail in one.
ARG UV_TORCH_BACKEND
COPY . /opt/gestures
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode \
        --constraints /opt/gestures/constraints.txt /opt/gestures \
    && pip uninstall --yes uv \
    && useradd --create-home --uid 1000 ray

# `ray up` mounts the auth token at ~/.ray/auth_token. It reads HOME from the image's environment,
# and assumes /root without it. Docker would create a missing ~/.ray as root.
USER 1000
ENV HOME=/home/ray
WORKDIR /home/ray
RUN mkdir /home/ray/.ray

# GKE mounts the NVIDIA driver under /usr/local/nvidia, and does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

# These install the proxy's limits, and make packets and uploads cheaper. See docs/serving.md.
ENV RAY_worker_niceness=0 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=gestures.serving.packets.middleware \
    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 \
    MALLOC_MMAP_THRESHOLD_=33554432 \
    MALLOC_TRIM_THRESHOLD_=67108864

# With the text encoders inside, a new node downloads nothing.
RUN gestures download encoders
