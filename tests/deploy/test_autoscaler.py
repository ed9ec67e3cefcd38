"""The autoscaler's queries, run by Prometheus' own `promtool`."""

import re
import shutil

import pytest
import yaml

from tests.support.servers import ROOT, run

VALUES = yaml.safe_load((ROOT / "deploy/prometheus-adapter.values.yaml").read_text())
QUERIES = {rule["name"]["as"]: rule["metricsQuery"] for rule in VALUES["rules"]["custom"]}
IMAGES, VIDEO = "triton_request_seconds", "triton_video_pieces"

# For each pod: its models' requests a second and the seconds that each takes, and the two values that follow.
PODS = {
    "idle": ({"detect": (0, 0), "detect_video": (0, 0)}, 0, 0),
    "onnx": ({"detect": (100, 0.02), "detector": (100, 0.01), "preprocess": (5, 1)}, 0.02, 0),
    "named": ({"cars_detect": (30, 0.01), "v2_evaluate": (10, 0.05), "cars_detect_video": (2, 0.5)}, 0.02, 1),
    "video": ({"detect": (0, 0), "detect_video": (20, 0.4), "detector": (20, 0.1)}, 0, 8),
    "cameras": ({"detect": (0, 0), "detect_stream": (900, 0.03)}, 0.03, 0),
    "one-long-piece-now-and-then": ({"detect": (50, 0.005), "detect_video": (0.1, 2)}, 0.005, 0.2),
}


def series(interval_s, missed):
    """Ten minutes of Triton's two counters. A scrape that is `missed` is the last but one."""
    for pod, (models, *_) in PODS.items():
        for model, (rate, seconds) in models.items():
            for counter, growth in (("success", rate), ("duration_us", rate * seconds * 1e6)):
                values = [f"{growth * time_s:f}" for time_s in range(0, 601, interval_s)]
                values[-2] = "_" if missed else values[-2]
                labels = f'namespace="default",pod="{pod}",model="{model}",version="1"'
                yield {"series": f"nv_inference_request_{counter}{{{labels}}}", "values": " ".join(values)}


@pytest.mark.parametrize(("interval_s", "missed"), [(15, False), (60, False), (60, True)])
def test_every_pod_has_both_values_at_any_moment(interval_s, missed, tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH")
    checks = []
    for place, name in enumerate([IMAGES, VIDEO], 1):
        query = QUERIES[name].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'namespace="default"')
        expected = [{"labels": f'{{pod="{pod}"}}', "value": round(1000 * own[place])} for pod, own in PODS.items()]
        checks += [
            {"expr": f"round(1000 * ({query}))", "eval_time": f"{time_s}s", "exp_samples": expected}
            for time_s in (570, 599, 600, 630)
        ]
    test = {"interval": f"{interval_s}s", "input_series": [*series(interval_s, missed)], "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    done = run("promtool", "test", "rules", tmp_path / "test.yaml")
    assert (done.status, "SUCCESS" in done.out) == (0, True), done.out + done.err


def test_the_autoscaler_reads_what_the_adapter_supplies():
    metrics = yaml.safe_load((ROOT / "deploy/autoscaler.yaml").read_text())["spec"]["metrics"]
    assert [one["pods"]["metric"]["name"] for one in metrics] == list(QUERIES)
    assert set(re.findall(r"\[(\w+)\]", " ".join(QUERIES.values()))) == {VALUES["metricsRelistInterval"]}
