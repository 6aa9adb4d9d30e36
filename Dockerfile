FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/gpuvigil \
    && /opt/gpuvigil/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.12-slim
COPY --from=build /opt/gpuvigil /opt/gpuvigil
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin gpuvigil \
    && install -d -o gpuvigil /var/lib/gpuvigil
USER 10001
ENV PATH=/opt/gpuvigil/bin:$PATH GPUVIGIL_STATE_DIR=/var/lib/gpuvigil
ENTRYPOINT ["gpuvigil"]
CMD ["--help"]
