# `docker build .` gives every command. `docker build --target collector .` gives only what a GPU node needs.
FROM python:3.12-slim AS source
COPY . /source
WORKDIR /source
# The environment gets no pip of its own, which would add 12 MB.
RUN python -m venv --without-pip /opt/gpuvigil
ENV PIP_PYTHON=/opt/gpuvigil/bin/python PIP_NO_CACHE_DIR=1

FROM source AS build-collector
RUN python -m pip install --requirement requirements-collector.txt && python -m pip install --no-deps .

FROM source AS build
RUN python -m pip install --constraint constraints.txt .

FROM python:3.12-slim AS runtime
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin gpuvigil \
    && install -d -o gpuvigil /var/lib/gpuvigil
USER 10001
ENV PATH=/opt/gpuvigil/bin:$PATH GPUVIGIL_STATE_DIR=/var/lib/gpuvigil
ENTRYPOINT ["gpuvigil"]
CMD ["--help"]

FROM runtime AS collector
COPY --from=build-collector /opt/gpuvigil /opt/gpuvigil

FROM runtime
COPY --from=build /opt/gpuvigil /opt/gpuvigil
