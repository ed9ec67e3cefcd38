# Two targets: production (NVIDIA's image and its native backends) and cpu (the pip route). See docs/deploy.md.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.06-py3
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
# Either copies the built repository at REPOSITORY or, without one, exports MODEL.


FROM ${PYTHON_IMAGE} AS cpu-runtime
COPY . /src
RUN python3 -m venv /opt/dalidet \
 && /opt/dalidet/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[server]' onnxruntime \
 && printf '#!/bin/sh\nexec python3 -m dalidet.server "$@"\n' > /opt/dalidet/bin/tritonserver \
 && chmod +x /opt/dalidet/bin/tritonserver

FROM cpu-runtime AS cpu-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
WORKDIR /src
RUN if [ -n "$REPOSITORY" ]; then cp -r "$REPOSITORY" /models; else \
      /opt/dalidet/bin/pip install --no-cache-dir --constraint constraints.txt '.[export]' \
      && /opt/dalidet/bin/dalidet build --model "$MODEL" --device cpu --out /models; \
    fi && chmod -R a+rX /models

FROM ${PYTHON_IMAGE} AS cpu
COPY --from=cpu-runtime /opt/dalidet /opt/dalidet
ENV PATH=/opt/dalidet/bin:$PATH DALIDET_CACHE=/opt/dalidet/cache HTTP_PORT=8000
# Lays out the backends now, so that the container needs no writable folder but /tmp and /dev/shm.
RUN python3 -c "from dalidet.server.runtime import find_runtime; find_runtime({'dali'})"
COPY --from=cpu-models /models /models
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=5m \
  CMD python3 -c "import urllib.request as web; web.urlopen('http://127.0.0.1:$HTTP_PORT/v2/health/ready', timeout=5)"
CMD ["tritonserver", "--model-repository=/models", "--http-address=0.0.0.0", "--grpc-address=0.0.0.0", "--metrics-address=0.0.0.0"]


FROM ${TRITON_IMAGE} AS production-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
COPY . /src
WORKDIR /src
# No [dali] extra: the pipelines are serialized by the DALI that this image has on PYTHONPATH.
RUN if [ -n "$REPOSITORY" ]; then cp -r "$REPOSITORY" /models; else \
      pip install --no-cache-dir --break-system-packages --ignore-installed --constraint constraints.txt '.[export]' onnxruntime \
      && dalidet build --model "$MODEL" --device gpu --engine onnx --out /models; \
    fi && chmod -R a+rX /models

FROM ${TRITON_IMAGE} AS production
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --break-system-packages --constraint /tmp/constraints.txt pillow
COPY --from=production-models /models /models
ENV HTTP_PORT=8000 PYTHONDONTWRITEBYTECODE=1
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=5m \
  CMD python3 -c "import urllib.request as web; web.urlopen('http://127.0.0.1:$HTTP_PORT/v2/health/ready', timeout=5)"
# The pool holds the pixels of a full queue; past it, Triton moves tensors through the host.
CMD ["tritonserver", "--model-repository=/models", "--cuda-memory-pool-byte-size=0:2147483648"]
