# From the project's root:  docker build --file infra/Dockerfile --tag hfr:0.9.0 .
# For NVIDIA GPUs, add:     --build-arg DEVICE=cuda --tag hfr:0.9.0-cuda
ARG DEVICE=cpu
FROM python:3.14-slim-trixie AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/opt/hfr/constraints.txt
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/hfr/

FROM base AS cpu
# hadolint ignore=DL3013,DL3042
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch torchvision

# torch's default build includes the CUDA libraries. Triton needs a C compiler at run time.
FROM base AS cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# hadolint ignore=DL3006
FROM ${DEVICE}
# hfr sets these itself, but the Ray, MLflow and Prefect servers also run from this image.
ENV DO_NOT_TRACK=1 \
    AWS_EC2_METADATA_DISABLED=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_PROGRESS_BARS=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    MLFLOW_UV_AUTO_DETECT=false \
    ORT_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    RAY_AUTH_MODE=token \
    OPENCV_FOR_THREADS_NUM=1 \
    HFR_MODELS=/opt/hfr/models
COPY pyproject.toml README.md LICENSE /tmp/source/
COPY hfr_core /tmp/source/hfr_core
COPY flows /tmp/source/flows
COPY serve /tmp/source/serve
COPY infra/serve.yaml infra/mlflow-auth.ini /opt/hfr/
# Without ray_bootstrap_config.yaml in its home, Ray probes the cloud metadata addresses.
# hadolint ignore=DL3013,DL3042
RUN pip install "/tmp/source[hub,postgresql]" "mlflow[auth]" \
    && hfr models --download \
    && rm -r /tmp/source \
    && useradd --create-home --uid 1000 hfr \
    && install --directory --owner hfr /home/hfr/state \
    && echo "{}" > /home/hfr/ray_bootstrap_config.yaml
ENV HF_HUB_OFFLINE=1
USER 1000
WORKDIR /home/hfr/state
CMD ["hfr", "--help"]
