# Any Debian-like image with Python 3.11 or later, venv and CA certificates will do.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md /src/
COPY ckptsync /src/ckptsync
RUN python3 -m venv /opt/ckptsync \
    && /opt/ckptsync/bin/pip install --no-cache-dir /src \
    && /opt/ckptsync/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/ckptsync /opt/ckptsync
# Open to all, as the image runs under the trainer's uid. A new Docker volume takes its mode from these.
RUN mkdir -m 1777 /data /var/lib/ckptsync
ENV PATH=/opt/ckptsync/bin:$PATH HOME=/var/lib/ckptsync PYTHONUNBUFFERED=1
# A number, or Kubernetes cannot check runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/opt/ckptsync/bin/ckptsync"]
CMD ["--help"]
