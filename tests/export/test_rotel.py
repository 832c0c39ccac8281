"""Export through a real OTLP receiver."""

import pytest

from tests.export import traffic
from tests.export.servers import PROTOCOLS, eventually


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_demo_arrives_whole_with_its_metrics(rotel, protocol, tmp_path):
    sent = traffic.demo(rotel.env(protocol), tmp_path)

    assert len(sent) > 15
    assert rotel.spans(len(sent)) == sent
    metrics = {metric.name: metric for _, metric in eventually(rotel.sink.metrics)}
    [run] = [span for span in sent.values() if not span["parent"]]
    assert sum(point.as_double for point in metrics["agent_otel.cost"].sum.data_points) == (
        pytest.approx(run["attributes"]["agent_otel.cost.total_usd"])
    )
