"""Every metric, label, variable and route that the files for deployment name exists."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shared.process import free_port
from saltern.backends.cpu.weight_cache import cache_folder
from saltern.contracts.options import ServerOptions
from saltern.launch.cli.reading import read_command
from tests.fleet.nodes import Fleet
from tests.launch.commands import wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
ADMIN = {"Authorization": "Bearer admin"}
ADDED_BY_PROMETHEUS = {"job", "instance"}
EXIT_S = 3  # after the shutdown timeout


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


IMAGE_VARIABLES = dict(each.split("=") for each in shlex.split(instruction("ENV")))
DEPLOYMENT, SERVICE = documents("kubernetes.yaml")
POD = DEPLOYMENT["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
[MONITOR] = documents("pod-monitor.yaml")


@pytest.fixture(scope="module")
def router(tiny_model, tmp_path_factory):
    """Once a tenant has used it, a router has every kind of series."""
    tenants = tmp_path_factory.mktemp("deploy") / "tenants.toml"
    tenants.write_text('[tenants.acme]\nkey = "sk-acme-0123456789"\n')
    with Fleet(tiny_model) as fleet:
        engine = fleet.serve("--admin-key", "admin")
        router = fleet.route("--engine", engine.grpc, "--admin-key", "admin", "--tenants", tenants)
        router.ready()
        wait_for(lambda: router.http.get("/health").is_success)
        body, key = {"prompt": "Salt", "max_tokens": 2}, {"x-api-key": "sk-acme-0123456789"}
        router.http.post("/v1/completions", json=body, headers=key).raise_for_status()
        yield router


@pytest.fixture(scope="module")
def series(router):
    families = text_string_to_metric_families(router.http.get("/metrics", headers=ADMIN).text)
    return {each.name: set(each.labels) for family in families for each in family.samples}


def test_the_manual_lists_a_routers_series_and_queries_only_real_ones(series):
    listed = re.findall(r"saltern_node_\w+", (ROOT / "docs/reference/monitoring.md").read_text())
    queried = re.findall(r"saltern_\w+", (ROOT / "docs/operations.md").read_text())

    assert set(listed) == {name for name in series if name.startswith("saltern_node_")}
    assert queried and set(queried) <= set(series)


def test_the_dashboard_names_only_series_and_labels_that_exist(series):
    dashboard = json.loads((DEPLOY / "grafana.json").read_text())
    queries = [each["query"] for each in dashboard["templating"]["list"] if each["type"] == "query"]
    for panel in dashboard["panels"]:
        queries += [f"{each['expr']} {each['legendFormat']}" for each in panel.get("targets", [])]

    for query in queries:
        names = re.findall(r"saltern_\w+", query)
        places = re.findall(r"by \((.*?)\)|\{\{(.*?)\}\}|(\w+)=|, (\w+)\)", query)
        labels = set(re.findall(r"\w+", " ".join(map("".join, places))))
        assert names, query
        for name in names:
            assert labels <= series[name] | ADDED_BY_PROMETHEUS, query


def test_probes_need_no_key_and_scrapes_find_the_metrics(router):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert router.http.get(CONTAINER[probe]["httpGet"]["path"]).json()["status"] == "healthy"
    paths = {job["metrics_path"] for job in documents("prometheus.yml")[0]["scrape_configs"]}
    for path in paths | {each["path"] for each in MONITOR["spec"]["podMetricsEndpoints"]}:
        assert "saltern_engine_up" in router.http.get(path, headers=ADMIN).text


def test_the_health_check_tells_a_server_from_none(router):
    def check(port):
        variables = IMAGE_VARIABLES | {"SALTERN_PORT": str(port)}
        command = [sys.executable, "-I", DEPLOY / "healthcheck.py"]
        return subprocess.run(command, env=variables, capture_output=True).returncode

    assert [check(router.port), check(free_port())] == [0, 1]


def test_the_image_serves_where_it_says_and_caches_on_its_volume(monkeypatch):
    settings, warnings = read_command(json.loads(instruction("CMD")), IMAGE_VARIABLES)
    server = settings.pick(ServerOptions)

    assert warnings == []
    assert (server.host, server.port) == ("0.0.0.0", int(instruction("EXPOSE")))
    for name, value in IMAGE_VARIABLES.items():
        monkeypatch.setenv(name, value)
    assert cache_folder().is_relative_to(instruction("VOLUME"))


def test_the_pod_has_keys_and_time_to_drain():
    variables = {each["name"]: each.get("value", each["name"]) for each in CONTAINER["env"]}
    settings, warnings = read_command(CONTAINER["args"], IMAGE_VARIABLES | variables)
    server = settings.pick(ServerOptions)

    assert warnings == []
    assert server.api_key and server.admin_key
    assert CONTAINER["ports"] == [{"name": "http", "containerPort": server.port}]
    assert SERVICE["spec"]["ports"][0]["targetPort"] == "http"
    stopping = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + server.shutdown_timeout
    assert POD["terminationGracePeriodSeconds"] > stopping + EXIT_S
