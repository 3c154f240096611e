# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg SERVICE=events -t tidings-events .
# BASE is any image with glibc and with Python 3.11 or later as python3, with its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
COPY deploy/requirements.txt .
RUN python3 -m venv /opt/tidings && /opt/tidings/bin/pip install -r requirements.txt
COPY README.md pyproject.toml ./
COPY shared shared
COPY services services
COPY migrations migrations
RUN /opt/tidings/bin/pip install --no-deps . && /opt/tidings/bin/pip check

FROM ${BASE}
COPY --from=build /opt/tidings /opt/tidings
ARG SERVICE=events
ENV PATH=/opt/tidings/bin:$PATH SERVICE=$SERVICE TIDINGS_HOST=0.0.0.0 TIDINGS_PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python3", "-Ic", \
    "import http.client, os, sys; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TIDINGS_PORT']), timeout=4); \
c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
CMD ["sh", "-c", "exec tidings serve \"$SERVICE\""]
