# sparsegate for Ampere and later. CUDA comes in the wheels, and the driver from the host's NVIDIA Container Toolkit.
FROM python:3.12.12-slim-bookworm@sha256:593bd06efe90efa80dc4eee3948be7c0fde4134606dd40d8dd8dbcade98e669c

# Triton builds its launcher with a C compiler. Debian keeps only the newest build of a package, so a pin would break.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The dependencies are gigabytes, so a change to the source must not install them again. EXTRA=gpu12 is for CUDA 12.
ARG EXTRA=gpu
WORKDIR /usr/src/sparsegate
COPY pyproject.toml constraints.txt docker/constraints.sh docker/requirements.py ./
RUN --mount=type=cache,target=/root/.cache/pip \
    bash constraints.sh "$EXTRA" > pins.txt \
    && python requirements.py "$EXTRA" > requirements.txt \
    && pip install --constraint pins.txt --requirement requirements.txt

COPY README.md ./
COPY bench bench
COPY engines engines
COPY exporter exporter
COPY parity parity
RUN pip install --no-cache-dir --constraint pins.txt ".[$EXTRA]" \
    && sparsegate --help

# The home holds the compilers' caches. Anyone may write there, so that `docker run --user` works too.
RUN useradd --uid 1000 --create-home sparsegate && chmod 1777 /home/sparsegate
ENV HOME=/home/sparsegate USER=sparsegate NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/sparsegate
ENTRYPOINT ["sparsegate"]
CMD ["--help"]
