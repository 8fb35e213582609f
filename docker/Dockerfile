# Build from the repository's root: docker build -f docker/Dockerfile --target preprocess -t tandem-preprocess .
# The targets are preprocess, engine-cpu and engine-cuda.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
ENV TANDEM_HOST=0.0.0.0 TANDEM_PORT=50051 TANDEM_METRICS_PORT=9090 TANDEM_LOG_FORMAT=json
# Models and compiled kernels go to /cache, which a volume can keep.
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton HF_HUB_DISABLE_PROGRESS_BARS=1
RUN useradd --uid 10001 --no-create-home --home-dir /cache tandem && install -d -o tandem -g tandem /cache
WORKDIR /cache
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --timeout=10s --start-period=15m CMD ["tandem", "health"]

FROM base AS preprocess
COPY . /src
RUN pip install "/src[preprocess]"
USER 10001
ENTRYPOINT ["tandem", "preprocess"]

# An engine compiles its kernels at its first start, for the processor that it finds.
FROM base AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

FROM compiler AS engine-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==2.13.0
COPY . /src
RUN pip install "/src[engine]"
ENV TANDEM_DEVICE=cpu
USER 10001
ENTRYPOINT ["tandem", "engine"]

# torch's default build brings the CUDA libraries and Triton. The container runtime brings the driver.
FROM compiler AS engine-cuda
RUN pip install torch==2.13.0
COPY . /src
RUN pip install "/src[engine]"
ENV TANDEM_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
ENTRYPOINT ["tandem", "engine"]
