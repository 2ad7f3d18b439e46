ARG PYTHON_IMAGE=python:3.15-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
RUN python -m venv --without-pip /opt/streamweir \
    && python -m pip --python /opt/streamweir install --no-cache-dir \
    --constraint constraints.txt ".[all]"

FROM ${PYTHON_IMAGE}
# A new volume takes its owner from this directory.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/streamweir streamweir \
    && install -d -o streamweir -g streamweir -m 700 /var/lib/streamweir
COPY --from=build /opt/streamweir /opt/streamweir
# XDG_DATA_HOME places the SQLite file without overriding a `database_url` in the settings.
ENV PATH=/opt/streamweir/bin:$PATH \
    XDG_DATA_HOME=/var/lib \
    STREAMWEIR_HOST=0.0.0.0 \
    STREAMWEIR_PORT=8000
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/streamweir
EXPOSE 8000
# Not urllib, which would send the probe to a proxy named in the environment.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-I", "-S", "-c", \
    "import http.client, os, sys; \
    gateway = http.client.HTTPConnection('127.0.0.1', int(os.environ['STREAMWEIR_PORT'])); \
    gateway.request('GET', '/readyz'); \
    sys.exit(gateway.getresponse().status != 200)"]
ENTRYPOINT ["streamweir"]
CMD ["serve"]
