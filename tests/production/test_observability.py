"""Metrics, traces, logs and the dashboard."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tandem.settings.listen import LogFormat
from tandem.v1.generation_pb2 import GenerateBatchRequest, GenerateRequest
from tests.preprocess_service.helpers import fails
from tests.production import cluster
from tests.production.calls import Code, request, stub
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem

ROOT = Path(__file__).parents[2]


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def watched(llama):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    shared = {"otlp_endpoint": endpoint, "log_requests": True, "env": {"OTEL_BSP_SCHEDULE_DELAY": "50"}}
    with (
        cluster.engine(llama, cache_tokens=256, **shared) as engine,
        cluster.front(llama, engine, log_format=LogFormat.JSON, **shared) as front,
    ):
        front.engine, front.spans = engine, collector.spans
        yield front
    server.stop(0)


def metrics(front):
    return front.metrics() | front.engine.metrics()


def test_metrics_agree_with_what_callers_got(watched):
    before, connection = metrics(watched), stub(watched)
    answers = [connection.Generate(request(10, list(range(10, 50)))) for _ in range(2)]
    with fails(Code.INVALID_ARGUMENT):
        connection.Generate(request(top_k=-1))
    grown = {name: value - before.get(name, 0) for name, value in metrics(watched).items()}
    expected = {
        'tandem_requests_total{status="OK"}': 2,
        'tandem_requests_total{status="INVALID_ARGUMENT"}': 1,
        'tandem_engine_requests_total{status="INVALID_ARGUMENT"}': 1,
        "tandem_first_token_seconds_count": 2,
        "tandem_request_seconds_count": 2,
        "tandem_engine_queue_seconds_count": 2,
        "tandem_generated_tokens_total": 20,
        "tandem_engine_generated_tokens_total": 20,
        "tandem_prompt_tokens_total": 80,
        "tandem_engine_cached_tokens_total": 32,
        "tandem_engine_steps_total": 20,
        'tandem_engine_batch_sequences_bucket{le="1.0"}': 20,
    }
    assert {name: grown[name] for name in expected} == expected
    assert 0 < grown["tandem_inter_token_seconds_count"] <= 18
    assert 0 < grown["tandem_first_token_seconds_sum"] < grown["tandem_request_seconds_sum"]
    assert grown["tandem_engine_decode_seconds_sum"] == pytest.approx(sum(a.timings.decode_seconds for a in answers))

    drafted = connection.Generate(request(60, prompt_lookup_num_tokens=3)).usage
    list(connection.GenerateBatch(GenerateBatchRequest(requests=[request(150, [at] * 4) for at in range(5, 9)])))
    after = metrics(watched)
    assert after["tandem_engine_drafted_tokens_total"] == drafted.drafted_tokens > 0
    assert after["tandem_engine_accepted_tokens_total"] == drafted.accepted_tokens
    assert after["tandem_engine_preemptions_total"] > 0
    assert (after["tandem_engine_cache_blocks"], after["tandem_engine_held_blocks"]) == (16, 0)


def test_one_trace_runs_from_the_caller_through_both_services(watched):
    trace, caller = "ab" * 16, "cd" * 8
    stub(watched).Generate(request(request_id="traced"), metadata=[("traceparent", f"00-{trace}-{caller}-01")])

    def whole_trace():
        found = {span.name: span for span in watched.spans if span.trace_id.hex() == trace}
        return len(found) == 6 and found

    spans = services.wait_until(whole_trace)
    names = {span.span_id.hex(): name for name, span in spans.items()} | {caller: "caller"}
    assert {name: names[span.parent_span_id.hex()] for name, span in spans.items()} == {
        "tandem.generate": "caller",
        **dict.fromkeys(["preprocess", "tandem.engine"], "tandem.generate"),
        **dict.fromkeys(["queue", "prefill", "decode"], "tandem.engine"),
    }
    attributes = {each.key: each.value for each in spans["tandem.engine"].attributes}
    assert attributes["tandem.request_id"].string_value == "traced"
    assert attributes["tandem.generated_tokens"].int_value == 40
    assert all(trace in service.log() for service in (watched, watched.engine))
    assert stub(watched).Generate(request(1), metadata=[("traceparent", "nonsense")]).outputs


def test_logs_hold_ids_as_data_and_nothing_of_a_prompt(watched):
    hostile, connection = 'a"\n2030-01-01 ERROR forged \x1b[31m', stub(watched)
    private = {"prompt": {"text": "a private matter"}, "request_id": hostile}
    connection.Generate(GenerateRequest(**private, config={"max_new_tokens": 2}))
    with fails(Code.INVALID_ARGUMENT, "private"):
        connection.Generate(GenerateRequest(**private, config={"constraint": {"regex": "(private"}}))
    with pytest.raises(grpc.RpcError, match="private"):
        connection.Generate(GenerateRequest(**private, config={"logits_processors": [{"name": "quoting"}]}))
    entries = [entry for entry in map(json.loads, watched.log().splitlines()) if entry.get("request_id") == hostile]
    assert [entry["status"] for entry in entries][:2] == ["OK", "INVALID_ARGUMENT"]
    assert (entries[0]["generated_tokens"], entries[0]["engine"]) == (2, watched.engine)
    assert watched.engine.log().count(f"request_id={json.dumps(hostile)}") == 3
    services.wait_until(lambda: sum("forged" in str(span) for span in watched.spans) == 6)
    for text in (watched.log(), watched.engine.log(), str(watched.spans)):
        assert "private matter" not in text and "(private" not in text and "\x1b" not in text


def test_the_dashboard_the_autoscaler_and_the_docs_name_real_metrics(watched):
    samples = {name.partition("{")[0] for name in metrics(watched) if name.startswith("tandem_")}
    dashboard = json.loads((ROOT / "docker/grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for text in (*queries, (ROOT / "docker/kubernetes/engine.yaml").read_text()):
        assert set() < set(re.findall(r"tandem_\w+", text)) <= samples
    documented = set(re.findall(r"`(tandem_(?!client)\w+)`", (ROOT / "docs/deployment.md").read_text()))
    # Those by key have samples only on a server with keys, which test_fairness.py has.
    documented = {name for name in documented if not name.startswith("tandem_engine_key_")}
    assert documented == {re.sub("_(bucket|sum|count)$", "", name) for name in samples}


def test_a_taken_metrics_port_is_one_line(watched):
    done = tandem("preprocess", "no/such/model", "--port", 0, "--metrics-port", watched.port)
    assert_one_line_failure(done, "Cannot serve metrics")
