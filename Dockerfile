# NVIDIA's Triton image with its native dali and onnxruntime backends. docs/serve.md says what is untested.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.06-py3

FROM ${TRITON_IMAGE} AS build
ARG MODEL=facebook/detr-resnet-50
COPY . /src
# No [dali] extra: the pipelines must be serialized by the DALI that this image has on PYTHONPATH.
RUN pip install --no-cache-dir --break-system-packages --ignore-installed --constraint /src/constraints.txt '/src[export]' onnxruntime
RUN dalidet build --model "$MODEL" --device gpu --engine onnx --out /models

FROM ${TRITON_IMAGE}
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --break-system-packages --constraint /tmp/constraints.txt pillow
COPY --from=build /models /models
CMD ["tritonserver", "--model-repository=/models", "--cuda-memory-pool-byte-size=0:2147483648"]
