FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/consul-reconciler \
    && /opt/consul-reconciler/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin consul-reconciler \
    && install --directory --owner consul-reconciler --group consul-reconciler /var/lib/consul-reconciler
COPY --from=build /opt/consul-reconciler /opt/consul-reconciler
ENV PATH=/opt/consul-reconciler/bin:$PATH
# A number, so that a runtime can tell that it is not root.
USER 10001:10001
VOLUME /var/lib/consul-reconciler
EXPOSE 9746
ENTRYPOINT ["consul-reconciler"]
CMD ["run", "--listen", ":9746"]
