"""A scheduler's metrics, as Prometheus's own parser reads them."""

import urllib.request

from processes import DEADLINE_SECONDS
from prometheus_client.parser import text_string_to_metric_families


def scrape(port, path="/metrics", job=None):
    """By name, role and number. With job, only the samples that have that label."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=DEADLINE_SECONDS) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    assert all(family.documentation and family.type != "unknown" for family in families)
    return {
        (sample.name, sample.labels.get("role"), sample.labels.get("number")): sample.value
        for family in families
        for sample in family.samples
        if job in (None, sample.labels.get("job"))
    }
