# Three targets: gpu and cpu (the pip route) and production (NVIDIA's image and its native backends). See docs/deploy.md.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.06-py3
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
# Each either copies the built repository at REPOSITORY or, without one, exports MODEL.
# The reader of HEIC, whose wheel is under the GPL. `--build-arg HEIC=` leaves it out.
ARG HEIC=pillow-heif


FROM ${PYTHON_IMAGE} AS base
ENV PATH=/opt/dalidet/bin:$PATH HTTP_PORT=8000
EXPOSE 8000 8001 8002


FROM base AS cpu-runtime
ARG HEIC
COPY . /src
RUN python3 -m venv /opt/dalidet \
 && pip install --no-cache-dir --constraint /src/constraints.txt '/src[gateway,server]' onnxruntime $HEIC \
 && install /src/deploy/tritonserver /opt/dalidet/bin/

FROM cpu-runtime AS cpu-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
WORKDIR /src
RUN if [ -n "$REPOSITORY" ]; then cp -r "$REPOSITORY" /models; else \
      pip install --no-cache-dir --constraint constraints.txt '.[export]' \
      && dalidet build --model "$MODEL" --device cpu --out /models; \
    fi && chmod -R a+rX /models

FROM base AS cpu
COPY --from=cpu-runtime /opt/dalidet /opt/dalidet
ENV DALIDET_CACHE=/opt/dalidet/cache
# Lays out the backends now, so that the container needs no writable folder but /tmp and /dev/shm.
RUN python3 -c "from dalidet.server.launching.runtime import find_runtime; find_runtime({'dali'})"
COPY --from=cpu-models /models /models
USER 10001
HEALTHCHECK --interval=10s --timeout=60s --start-period=10m CMD python3 -m dalidet.server.probe "127.0.0.1:$HTTP_PORT"
CMD ["tritonserver", "--model-repository=/models"]


FROM base AS gpu-libraries
# The first start compiles the engine, which takes a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Apart from the source and the models, so that a change to those does not fetch 6 GB again.
COPY constraints.txt /tmp/
RUN python3 -m venv /opt/dalidet \
 && pip install --no-cache-dir --constraint /tmp/constraints.txt \
      torch nvidia-dali-cuda120 nvidia-pytriton onnxruntime-gpu

FROM gpu-libraries AS gpu-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
COPY . /src
WORKDIR /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
 && if [ -n "$REPOSITORY" ]; then cp -r "$REPOSITORY" /models; else \
      pip install --no-cache-dir --constraint constraints.txt '.[all-gpu]' \
      && dalidet build --model "$MODEL" --device gpu --engine compiled --out /models; \
    fi && chmod -R a+rX /models

FROM gpu-libraries AS gpu
ARG HEIC
COPY --from=gpu-models /wheel /tmp/wheel
COPY deploy/tritonserver /opt/dalidet/bin/
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt "$(echo /tmp/wheel/*.whl)[gateway,server,video]" $HEIC \
 && install --directory --owner 10001 --group 0 --mode 775 /cache
# The hardware JPEG and video decoders need the driver's video libraries. PyTorch asks for a user's name and home.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video USER=dalidet HOME=/tmp
ENV DALIDET_CACHE=/cache CUDA_CACHE_PATH=/cache/cuda
VOLUME /cache
COPY --from=gpu-models /models /models
USER 10001
HEALTHCHECK --interval=10s --timeout=60s --start-period=10m CMD python3 -m dalidet.server.probe "127.0.0.1:$HTTP_PORT"
CMD ["tritonserver", "--model-repository=/models"]


FROM ${TRITON_IMAGE} AS production-wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM ${TRITON_IMAGE} AS production-runtime
ARG HEIC
COPY constraints.txt /tmp/
COPY --from=production-wheel /wheel /tmp/wheel
# No [dali] extra: this image has its own DALI on PYTHONPATH.
RUN pip install --no-cache-dir --break-system-packages --ignore-installed --constraint /tmp/constraints.txt \
      "$(echo /tmp/wheel/*.whl)[gateway]" $HEIC

FROM production-runtime AS production-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
COPY . /src
WORKDIR /src
# SERIALIZE=1 writes a copied repository's pipelines again, for an image whose DALI they do not run on.
ARG SERIALIZE
RUN if [ -n "$REPOSITORY" ]; then \
      cp -r "$REPOSITORY" /models && if [ -n "$SERIALIZE" ]; then dalidet serialize --model-repository /models; fi; \
    else \
      pip install --no-cache-dir --break-system-packages --ignore-installed --constraint constraints.txt '.[export]' onnxruntime \
      && dalidet build --model "$MODEL" --device gpu --engine onnx --out /models; \
    fi && chmod -R a+rX /models

FROM production-runtime AS production
COPY deploy/tritonserver /opt/dalidet/bin/
COPY --from=production-models /models /models
ENV PATH=/opt/dalidet/bin:$PATH HTTP_PORT=8000
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=60s --start-period=10m CMD python3 -m dalidet.server.probe "127.0.0.1:$HTTP_PORT"
CMD ["tritonserver", "--model-repository=/models"]
