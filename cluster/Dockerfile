# One image for the head and every worker, since Dawn refuses a node whose versions differ from the driver's.
# Build it from the repository's root: docker build --file cluster/Dockerfile --tag REGISTRY/dawn:TAG .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget, and `ray up` calls ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/dawn/constraints.txt
COPY constraints.txt /opt/dawn/

# Dawn never runs PyTorch on a GPU, so an index of its CPU builds saves gigabytes.
ARG TORCH_INDEX
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

# NVIDIA's container runtime brings libcuda in from the host. Nothing brings HIP, so MI250 nodes need AMD's wheels.
ARG ROCM_INDEX
RUN if [ -n "$ROCM_INDEX" ]; then pip install --index-url "$ROCM_INDEX" 'rocm[libraries,device-gfx90a]==10.0.*'; fi

# KubeRay's probes and `ray job` need ray[default].
COPY pyproject.toml README.md /opt/dawn/
COPY dawn_dist /opt/dawn/dawn_dist
RUN pip install '/opt/dawn[hf,s3,cuda,rocm,cuda-run,rocm-run]' 'ray[default]'
# For the autoscaler of `ray up`. Only one version fits the botocore that s3fs chose, and pip takes minutes to find it.
RUN pip install "boto3==$(python -c 'import botocore; print(botocore.__version__)')"

RUN useradd --create-home --uid 1000 dawn
USER 1000
WORKDIR /home/dawn
# `ray up` mounts its token in this folder, which Docker would otherwise make as root.
RUN mkdir .ray
# A head that lacks this file asks the clouds' metadata addresses which cloud it is on. `ray up` writes its own over it.
RUN echo '{}' >ray_bootstrap_config.yaml
# With its statistics off, Ray would still post one report, to say so.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" NVIDIA_DRIVER_CAPABILITIES=compute,utility
