"""Reads the metrics that `iostall watch` serves, and the dashboard's queries."""

import contextlib
import http.client
import json

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from iostall.watch.metrics.samples import as_metrics
from tests.support.running import ROOT

DEPLOY = ROOT / "deploy"


def scrape(url):
    with contextlib.closing(http.client.HTTPConnection(url.split("/")[2], timeout=30)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def values(text, name, /, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    named = [sample for sample in samples if sample.name == f"iostall_{name}"]
    return [sample.value for sample in named if sample.labels.items() >= labels.items()]


def exposed(samples):
    class Fixed:
        def collect(self):
            return as_metrics(samples)

    return generate_latest(Fixed()).decode()


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/iostall.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]
