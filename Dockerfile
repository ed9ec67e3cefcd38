# Three targets: gpu and cpu (Triton from pip) and production (NVIDIA's image and its native backends). See docs/deploy.md.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.06-py3
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
# Each either copies the built repository at REPOSITORY or, without one, exports MODEL.
# The readers of HEIC and of video hold code under the GPL. `--build-arg HEIC=` and `--build-arg VIDEO=` leave them out.
ARG HEIC=pillow-heif
ARG VIDEO=av


FROM ${PYTHON_IMAGE} AS base
ENV PATH=/opt/dalidet/bin:$PATH HTTP_PORT=8000
EXPOSE 8001 8002
# A volume for dalidet cameras takes its owner from this.
RUN install --directory --owner 10001 --group 0 --mode 775 /seen


FROM base AS cpu-runtime
ARG HEIC
ARG VIDEO
COPY . /src
RUN python3 -m venv /opt/dalidet \
 && pip install --no-cache-dir --constraint /src/constraints.txt '/src[gateway,server]' onnxruntime $HEIC $VIDEO \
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
RUN python3 -c "from dalidet.server.launching.runtime import find_runtime as find; find({'dali'}); find({'dali'}, supervised=False)"
COPY --from=cpu-models /models /models
USER 10001
HEALTHCHECK --interval=10s --timeout=60s --start-period=10m CMD python3 -m dalidet.server.probe "127.0.0.1:$HTTP_PORT"
CMD ["tritonserver", "--model-repository=/models"]


FROM base AS gpu-libraries
# The first start compiles the engine, and each start the check of JPEGs.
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
ARG VIDEO
COPY --from=gpu-models /wheel /tmp/wheel
COPY deploy/tritonserver /opt/dalidet/bin/
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt "$(echo /tmp/wheel/*.whl)[gateway,server]" $HEIC $VIDEO \
 && install --directory --owner 10001 --group 0 --mode 775 /cache
# The hardware JPEG and video decoders need the driver's video libraries. PyTorch asks for a user's name and home.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video USER=dalidet HOME=/tmp
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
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
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /tmp/
# The compiled engine has an environment of its own, with the gpu image's packages. -I hides this image's DALI from pip.
ENV ENGINE_VENV=/opt/tritonserver/backends/dalidet_compiled/venv
RUN python3 -I -m venv $ENGINE_VENV \
 && $ENGINE_VENV/bin/python3 -I -m pip install --no-cache-dir --constraint /tmp/constraints.txt torch nvidia-dali-cuda120
COPY deploy/dalidet_compiled/model.py /opt/tritonserver/backends/dalidet_compiled/
COPY deploy/dalidet_dali/model.py /opt/tritonserver/backends/dalidet_dali/
COPY --from=production-wheel /wheel /tmp/wheel
ARG HEIC
ARG VIDEO
# The supervisor and Triton's workers use the image's Python. No [dali] extra: that has NVIDIA's DALI on PYTHONPATH.
RUN $ENGINE_VENV/bin/python3 -I -m pip install --no-cache-dir --constraint /tmp/constraints.txt /tmp/wheel/*.whl $VIDEO \
 && pip install --no-cache-dir --break-system-packages --ignore-installed --constraint /tmp/constraints.txt \
      "$(echo /tmp/wheel/*.whl)[gateway]" $HEIC $VIDEO \
 && install --directory --owner 10001 --group 0 --mode 775 /cache

FROM production-runtime AS production-models
ARG REPOSITORY
ARG MODEL=facebook/detr-resnet-50
ARG ENGINE=compiled
COPY . /src
WORKDIR /src
RUN if [ -n "$REPOSITORY" ]; then cp -r "$REPOSITORY" /models; else \
      $ENGINE_VENV/bin/python3 -I -m pip install --no-cache-dir --constraint constraints.txt '.[export]' onnxruntime \
      && env -u PYTHONPATH $ENGINE_VENV/bin/dalidet build --model "$MODEL" --device gpu --engine "$ENGINE" --out /models; \
    fi
# SERIALIZE=1 writes the pipelines again, for an image whose DALI they do not run on.
ARG SERIALIZE
RUN if [ -n "$SERIALIZE" ]; then dalidet serialize --model-repository /models; fi && chmod -R a+rX /models

FROM production-runtime AS production
COPY deploy/tritonserver /opt/dalidet/bin/
COPY --from=production-models /models /models
ENV PATH=/opt/dalidet/bin:$PATH HTTP_PORT=8000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video USER=dalidet HOME=/tmp
ENV LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/usr/local/nvidia/lib64
ENV DALIDET_CACHE=/cache CUDA_CACHE_PATH=/cache/cuda
VOLUME /cache
USER 10001
EXPOSE 8001 8002
# A volume for dalidet cameras takes its owner from this.
RUN install --directory --owner 10001 --group 0 --mode 775 /seen
HEALTHCHECK --interval=10s --timeout=60s --start-period=10m CMD python3 -m dalidet.server.probe "127.0.0.1:$HTTP_PORT"
CMD ["tritonserver", "--model-repository=/models"]
