# The default build of torch runs on CUDA and on a CPU. For a much smaller CPU-only image, pass the address of
# PyTorch's CPU package index: --build-arg TORCH_INDEX=...
FROM python:3.11.13-slim-bookworm AS build
ARG TORCH_INDEX=""
RUN python -m venv /opt/rewardline
ENV PATH=/opt/rewardline/bin:$PATH
WORKDIR /source
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md LICENSE dvc.yaml ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[s3]'

FROM python:3.11.13-slim-bookworm
# git for DVC, and g++ for torch.compile and Triton. Debian keeps only the newest version of each, so neither is pinned.
RUN apt-get update \
    && apt-get install -y --no-install-recommends git g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 rewardline \
    && install -d -o rewardline /workspace /store
COPY --from=build /opt/rewardline /opt/rewardline
ENV PATH=/opt/rewardline/bin:$PATH \
    DO_NOT_TRACK=1 \
    DVC_NO_ANALYTICS=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_SERVER_ANALYTICS_ENABLED=false
USER 1000
WORKDIR /workspace
CMD ["rewardline", "run"]
