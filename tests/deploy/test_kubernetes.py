"""The manifests against a real API server. DALIDET_TEST_KUBERNETES names a folder with it, etcd and kubectl."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import yaml

from dalidet.client import replay
from dalidet.machine import free_ports
from dalidet.server.launching.launch import DEFAULT_PORTS
from tests.support.gateways import call, gateway_for
from tests.support.samples import jpeg
from tests.support.servers import ROOT, blocks, run, started, wait_for

POD = yaml.safe_load((ROOT / "deploy/deployment.yaml").read_text())["spec"]["template"]["spec"]
TRITON, GATEWAY = POD["containers"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not os.environ.get("DALIDET_TEST_KUBERNETES"):
        pytest.skip("DALIDET_TEST_KUBERNETES does not name a folder with kube-apiserver, etcd and kubectl")
    programs, folder = Path(os.environ["DALIDET_TEST_KUBERNETES"]), tmp_path_factory.mktemp("kubernetes")
    store, peer, port = free_ports("127.0.0.1", 3)
    assert run("openssl", "genrsa", "-out", folder / "key").status == 0
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    urls = f"http://127.0.0.1:{store}"
    etcd = [
        f"--listen-client-urls={urls}",
        f"--advertise-client-urls={urls}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    api = [f"--etcd-servers={urls}", "--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=certs"]
    api += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--token-auth-file=tokens"]
    api += ["--service-account-key-file=key", "--service-account-signing-key-file=key", "--service-account-issuer=test"]
    client = [programs / "kubectl", f"--server=https://127.0.0.1:{port}", "--token=test", "--insecure-skip-tls-verify"]
    client += ["--kubeconfig=/dev/null", f"--cache-dir={folder}/cache"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for program, flags in (("etcd", etcd), ("kube-apiserver", api)):
            stack.callback(
                stack.enter_context(subprocess.Popen([programs / program, *flags], cwd=folder, stderr=log)).kill
            )
        wait_for(lambda: run(*client, "get", "namespace", "default").status == 0)
        yield lambda *arguments, **options: run(*client, *arguments, **options)


def test_the_manifests_pass_a_strict_server_side_dry_run(kubectl):
    assert kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted").status == 0
    apply = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    done = kubectl(*apply, "--kustomize", ROOT / "deploy", "--output=yaml")
    assert done.status == 0, done.err
    objects = {(one["kind"], one["metadata"]["name"]): one["spec"] for one in yaml.safe_load(done.out)["items"]}
    labels = objects["Deployment", "dalidet"]["template"]["metadata"]["labels"]
    assert objects["Service", "dalidet"]["selector"] == objects["Service", "dalidet-http"]["selector"] == labels
    assert objects["PodDisruptionBudget", "dalidet"]["selector"]["matchLabels"] == labels
    policy = objects["NetworkPolicy", "dalidet"]
    assert (policy["podSelector"], policy["policyTypes"]) == ({"matchLabels": labels}, ["Ingress", "Egress"])
    assert "egress" not in policy
    assert {port["port"]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]} == {
        8080: None,
        8001: [
            {"podSelector": {"matchExpressions": [{"key": "dalidet-client", "operator": "In", "values": ["true"]}]}}
        ],
        8002: [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}],
    }

    misspelt = kubectl("kustomize", ROOT / "deploy").out.replace("startupProbe", "startProbe")
    assert "unknown field" in kubectl(*apply, "--filename=-", input=misspelt).err


def test_the_shared_cache_takes_the_place_of_each_pods_own(kubectl, tmp_path):
    settings = Path(shutil.copytree(ROOT / "deploy", tmp_path / "deploy")) / "kustomization.yaml"
    settings.write_text(settings.read_text().replace("# components:", "components:"))
    done = kubectl("apply", "--dry-run=server", "--validate=strict", "--kustomize", settings.parent, "--output=yaml")
    assert done.status == 0, done.err
    objects = {one["kind"]: one for one in yaml.safe_load(done.out)["items"]}
    claim = {"claimName": objects["PersistentVolumeClaim"]["metadata"]["name"]}
    volumes = objects["Deployment"]["spec"]["template"]["spec"]["volumes"]
    assert {"name": "cache", "persistentVolumeClaim": claim} in volumes


def test_the_manifests_of_cameras_pass_it_too(kubectl):
    assert kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted").status == 0
    apply = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=yaml"]
    done = kubectl(*apply, "--kustomize", ROOT / "deploy/cameras")
    assert done.status == 0, done.err
    objects = {one["kind"]: one for one in yaml.safe_load(done.out)["items"]}
    pod = objects["StatefulSet"]["spec"]["template"]
    assert pod["metadata"]["labels"] == {"app.kubernetes.io/name": "dalidet-cameras", "dalidet-client": "true"}
    assert (
        objects["ConfigMap"]["metadata"]["name"] == pod["spec"]["volumes"][0]["configMap"]["name"] == "dalidet-cameras"
    )


def test_the_gateway_gets_the_secret_that_the_manual_makes(kubectl):
    [command] = re.findall(r"\| kubectl (create secret .*)", "".join(blocks("deploy.md", "sh")))
    secret = yaml.safe_load(kubectl(*command.split(), "--dry-run=server", "--output=yaml", input="0123\n").out)
    [volume] = [one["secret"] for one in POD["volumes"] if "secret" in one]
    assert (volume["secretName"], volume["items"][0]["key"]) == (secret["metadata"]["name"], *secret["data"])


def test_the_deployments_gateway_refuses_a_caller_without_the_token(server, tmp_path):
    [volume] = [one for one in POD["volumes"] if "secret" in one]
    [folder] = [one["mountPath"] for one in GATEWAY["volumeMounts"] if one["name"] == volume["name"]]
    (tmp_path / volume["secret"]["items"][0]["path"]).write_text("0123\n")
    flags = [flag.replace(folder, str(tmp_path)) for flag in GATEWAY["args"][2:] if not flag.startswith("--host")]
    with gateway_for(server.grpc_url, *flags) as address:
        assert call(address, "/detect", jpeg())[0] == 401
        assert call(address, "/detect", jpeg(), Authorization="Bearer 0123")[0] == 200


def test_triton_passes_the_deployments_probes_and_ending_connections_fails_no_request(repository, shards, tmp_path):
    flags = [flag.replace("age=30000", "age=300") for flag in TRITON["args"][2:]]
    assert TRITON["startupProbe"]["grpc"] == TRITON["readinessProbe"]["grpc"] == {"port": DEFAULT_PORTS["grpc"]}
    with started(repository, only=["detect", "evaluate"], flags=flags) as server:
        with grpc.insecure_channel(server.grpc_url) as channel:  # the kubelet's call, and the status SERVING
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=20) == b"\x08\x01"
        assert run(sys.executable, *TRITON["livenessProbe"]["exec"]["command"][1:], server.http_url).status == 0
        metrics = replay(shards, tmp_path, url=server.grpc_url, repeat=4)
    assert (metrics["answered"], metrics["passed"]) == (160, True)
