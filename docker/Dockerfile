# Build from the repository's root: docker build -f docker/Dockerfile .
# Both base images have the version in .python-version.
FROM python:3.14-slim AS build
# For example "[gpu]" or "[gpu,text,image]".
ARG EXTRAS=""
# compose.gpu.yaml sets this to "[gpu]", which is installed in addition to EXTRAS.
ARG GPU_EXTRA=""
WORKDIR /src
COPY pyproject.toml README.md LICENSE constraints.txt ./
COPY client/typicality client/typicality
COPY service service
RUN python -m venv /opt/typicality && /opt/typicality/bin/pip install --no-cache-dir -c constraints.txt ".$EXTRAS" ".$GPU_EXTRA"

FROM python:3.14-slim
ARG EXTRAS=""
ARG GPU_EXTRA=""
# Triton compiles its launcher with a C compiler.
RUN case "$EXTRAS$GPU_EXTRA" in *gpu*) apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists ;; esac
RUN useradd --uid 10001 --home-dir /data --create-home typicality
COPY --from=build /opt/typicality /opt/typicality
# The user's home is the volume: it contains the store, the secrets, compiled kernels and encoders.
ENV PATH=/opt/typicality/bin:$PATH HOME=/data NUMBA_CACHE_DIR=/data/numba TYPICALITY_STORE=/data/store
USER typicality
WORKDIR /data
VOLUME /data
EXPOSE 8000
CMD ["typicality", "serve", "--host", "0.0.0.0", "--port", "8000"]
