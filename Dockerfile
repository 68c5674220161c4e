# A CPU image. docs/deploying.md says how to build and run it.
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS build
# Debian drops a package's old version at each update, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY src src
ARG EXTRAS=grpc,media
RUN python -m venv /opt/saltern \
    && /opt/saltern/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin saltern \
    && install -d -o saltern -g saltern /cache
COPY --from=build /opt/saltern /opt/saltern
COPY --chmod=755 deploy/healthcheck.py /opt/saltern/healthcheck.py
# Variables and not flags, so that they still hold when `docker run` gives its own command.
ENV PATH=/opt/saltern/bin:$PATH \
    HF_HOME=/cache/huggingface \
    SALTERN_CACHE=/cache/saltern \
    SALTERN_HOST=0.0.0.0 \
    SALTERN_PORT=8000
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /cache
EXPOSE 8000
# The first start downloads and packs the model. Three failures outlast an engine's restart.
HEALTHCHECK --interval=10s --timeout=6s --start-period=15m --retries=3 \
    CMD ["python", "-I", "/opt/saltern/healthcheck.py"]
# No shell in between: the launcher gets the signals, and reaps orphans.
ENTRYPOINT ["saltern"]
CMD ["serve"]
