import json
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tandem_client.loadtest import Plan, Report, render_page, run
from tandem_client.loadtest.results import Sample, summarize
from tandem_client.loadtest.runner import next_rate
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem

SMALL = {"prompt_tokens": (4, 9), "max_new_tokens": 6, "ignore_eos": True, "warmup": 0}


def scrape(live):
    with urllib.request.urlopen(live.metrics_url) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return {each.name: each.value for family in families for each in family.samples if not each.labels}


@pytest.mark.parametrize("protocol", ["grpc", "openai"])
def test_counts_and_rates_agree_with_the_servers_metrics(live, protocol):
    mix = dict.fromkeys(["greedy", "sample", "beam", "guidance", "lookup"], 1)
    before, started = scrape(live), time.perf_counter()
    stage = run(Plan(target=live if protocol == "grpc" else live.url, requests=10, mix=mix, **SMALL)).main
    elapsed = time.perf_counter() - started
    grown = {name: value - before[name] for name, value in scrape(live).items()}
    assert (stage.failures, stage.modes) == ({}, dict.fromkeys(mix, 2))
    assert stage.completed == grown["tandem_request_seconds_count"] == 10
    assert stage.output_tokens == grown["tandem_generated_tokens_total"] == 60
    assert stage.prompt_tokens == grown["tandem_prompt_tokens_total"]
    # One request at a time: the server's own time lies within the stage's, and that within the call's.
    assert 60 / elapsed <= stage.output_tokens_per_second <= 60 / grown["tandem_request_seconds_sum"]


def test_the_command_prints_json_and_writes_a_page(live, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("the fox\n" + "x" * 300 + "\n")
    flags = ["--prompts", prompts, "--rate", 50, "--requests", 6, "--max-new-tokens", 3, "--chat"]
    done = tandem("loadtest", "--target", live, *flags, "--json", "--report", tmp_path / "page.html")
    result = json.loads(done.stdout)
    assert (result["version"], result["completed"], result["failures"]) == (1, 3, {"INVALID_ARGUMENT": 3})
    assert (tmp_path / "page.html").read_text() == render_page(Report.from_json(done.stdout))


def test_the_command_prints_tables_and_fails_if_nothing_completes(live):
    done = tandem("loadtest", "--target", live.url, "--prompt-tokens", 500, "--duration", 0.05, "--concurrency", 2)
    assert "HTTP_400" in done.stdout and "Inter-token" in done.stdout
    assert_one_line_failure(done, "No request completed")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server(scheme):
    with pytest.raises(ConnectionError):
        run(Plan(target=f"{scheme}127.0.0.1:{services.free_port()}"))


@pytest.mark.parametrize(("objective", "rates", "best"), [(600, [40, 80, 160], 160), (1e-9, [40, 20, 10], None)])
def test_a_sweep_follows_its_objective(live, objective, rates, best):
    report = run(Plan(target=live, sweep=True, sweep_steps=3, rate=40, requests=2, slo_total=objective, **SMALL))
    assert ([stage.rate for stage in report.stages], report.best_rate) == (rates, best)


def test_a_sweep_closes_in_on_the_limit():
    stages = []
    while rate := next_rate(stages, 1):
        stages.append(summarize([Sample("greedy", 0, ended=rate)], 0, {"total": 11}, None, rate))
    assert 11 / 1.05 <= max(stage.rate for stage in stages if stage.within_objective) <= 11


def test_figures_count_from_when_a_request_was_due():
    samples = [
        Sample("greedy", due=10, arrivals=[11, 11.5, 12], ended=12, output_tokens=3),
        Sample("greedy", due=10, arrivals=[13, 14], ended=14, output_tokens=5),
        Sample("greedy", due=10, ended=10.1, status="UNAVAILABLE"),
    ]
    stage = summarize(samples, 10, {"first_token": 2}, 3, None)
    assert (stage.first_token.p50, stage.inter_token.p50, stage.total.max) == (2, 0.5, 4)
    assert (stage.output_tokens_per_second, stage.goodput, stage.within_objective) == (2, 0.25, False)


@pytest.mark.parametrize(
    "values", [{"rate": float("nan")}, {"rate": 1, "concurrency": 1}, {"sweep": True}, {"mix": {"fast": 1}}]
)
def test_a_bad_plan_names_its_field(values):
    with pytest.raises(ValueError, match=next(iter(values))):
        Plan(**values)


def test_a_stored_result_of_version_1_opens():
    text = Path(__file__).with_name("result-v1.json").read_text()
    report = Report.from_json(text)
    assert json.loads(report.to_json()) == json.loads(text)
    page = render_page(replace(report, model="<script>"))
    assert page.count("<svg") == 3 and "<script" not in page
    with pytest.raises(ValueError, match="version: got 2"):
        Report.from_json('{"version": 2}')
