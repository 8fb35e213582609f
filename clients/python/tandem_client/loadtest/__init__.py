"""The load tester: `run(Plan(...))` gives a `Report`."""

from tandem_client.loadtest.page import render_page
from tandem_client.loadtest.plan import Plan
from tandem_client.loadtest.prompt_files import read_prompts
from tandem_client.loadtest.results import Percentiles, Report, Stage
from tandem_client.loadtest.runner import Progress, run, run_async

__all__ = ["Percentiles", "Plan", "Progress", "Report", "Stage", "read_prompts", "render_page", "run", "run_async"]
