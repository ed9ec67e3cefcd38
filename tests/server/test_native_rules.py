"""Every generated model obeys NVIDIA's native DALI backend, and our adapter refuses what that would."""

import itertools
import re

import pytest
from google.protobuf import json_format
from nvidia.dali import Pipeline, fn, types
from tritonclient.grpc import model_config_pb2 as pb

from dalidet.builds.engines import DALI_BACKENDS
from dalidet.pipelines import Recipe
from dalidet.pipelines.ensembles.layout import models_of
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from dalidet.server.backends.native_rules import check_model
from tests.support.sample_cases import SAMPLES

OPTIONS = [
    {},
    {"resize": "stretch", "label_format": "cxcywh_normalised", "name": "a-b_1"},
    {"resize": "checkpoint", "label_format": "xywh"},
    *({"canvas": (64, 96), "sample": settings} for settings in SAMPLES.values()),
]


@pytest.fixture(scope="module")
def opened(checkpoint):
    return open_source(Recipe(model=str(checkpoint)))


def as_dict(config):
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


@pytest.mark.parametrize("engine", ["onnx", "compiled"])
def test_no_step_of_detect_on_a_cpu_is_a_lone_instance_that_the_batcher_could_leave_idle(opened, engine):
    def counts(**options):
        models = models_of(plan(Recipe(device="cpu", engine=engine, **options), opened)).values()
        configs = {model.config.name: model.config for model in models}
        return [configs[step.model_name].instance_group[0].count for step in configs["detect"].ensemble_scheduling.step]

    assert set(counts()) == {2}
    assert counts(instances=1) == ([2, 1, 1] if engine == "onnx" else [2])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("options", [*OPTIONS, {"engine": "compiled", "resize": "letterbox"}], ids=str)
def test_generated_models_obey_the_native_backend(opened, options, device):
    models = models_of(plan(Recipe(device=device, **{"engine": "onnx"} | options), opened)).values()
    pipelines = {model.config.name: model for model in models if model.config.backend in DALI_BACKENDS}
    assert len(pipelines) >= 4
    for model in pipelines.values():
        config, serialized = model.config, model.files["1/model.dali"]
        assert re.fullmatch(r"[\w.-]+", config.name, re.ASCII)
        is_ours = options.get("engine") == "compiled" and config.name in ("decode_image", "prepare_sample")
        assert (config.backend, config.runtime) == ("dalidet_dali" if is_ours else "dali", "")
        assert config.dynamic_batching.default_queue_policy.max_queue_size
        assert b"PythonFunction" not in serialized
        for tensor in config.input:
            assert not tensor.optional
            assert tensor.allow_ragged_batch == (-1 in tensor.dims)
        for tensor in (*config.input, *config.output):
            assert tensor.dims
            assert tensor.data_type != pb.TYPE_STRING
        for tensor in config.output:  # unequal shapes within one request would be corrupted
            assert -1 not in tensor.dims or config.max_batch_size == 1
        if config.instance_group[0].kind == pb.ModelInstanceGroup.KIND_CPU:
            check_model(as_dict(config), serialized, None)

    for ensemble in (model.config for model in models if model.config.platform == "ensemble"):
        steps = ensemble.ensemble_scheduling.step
        for earlier, step in itertools.pairwise(steps):  # one chain, which a full queue cannot deadlock
            assert set(earlier.output_map.values()) & set(step.input_map.values())
        used = {tensor.name for tensor in ensemble.output}
        used |= {name for step in steps for name in step.input_map.values()}
        for step in (step for step in steps if step.model_name in pipelines):
            assert set(step.output_map) == {tensor.name for tensor in pipelines[step.model_name].config.output}
            assert set(step.output_map.values()) <= used


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda config: setattr(config.input[0], "optional", True), "optional"),
        (lambda config: setattr(config.input[0], "data_type", pb.TYPE_STRING), "is a string"),
        (lambda config: setattr(config.input[0], "name", "OTHER"), "the pipeline uses"),
        (lambda config: setattr(config.input[1], "data_type", pb.TYPE_INT64), "TYPE_INT32 in the pipeline"),
        (lambda config: config.input[1].dims.append(1), "rank 2 in the config"),
        (lambda config: config.input[1].reshape.SetInParent(), "is a scalar"),
        (lambda config: config.output.pop(), "2 outputs, but the pipeline has 3"),
        (lambda config: config.output.reverse(), "SIZE is TYPE_INT32 in the config"),
    ],
)
def test_the_adapter_refuses_what_the_native_backend_would(opened, damage, cause):
    model = models_of(plan(Recipe(device="cpu"), opened))["prepare_boxes"]
    damage(model.config)
    with pytest.raises(ValueError, match=cause):
        check_model(as_dict(model.config), model.files["1/model.dali"], None)


def test_the_adapter_refuses_an_input_that_the_pipeline_does_not_use():
    with Pipeline(batch_size=1, num_threads=1, device_id=None) as pipeline:
        used, _ = (fn.external_source(name=name, dtype=types.UINT8, ndim=1) for name in "AB")
        pipeline.set_outputs(used + used)
    tensors = [{"name": name, "data_type": "TYPE_UINT8", "dims": [1]} for name in "ABC"]
    with pytest.raises(ValueError, match=r"the pipeline uses \['A'\]"):
        check_model({"input": tensors[:2], "output": tensors[2:]}, pipeline.serialize(), None)
