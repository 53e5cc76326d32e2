from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from healthguard.model.allocations import PendingJob
from healthguard.model.report import Gpu, Job, Report
from healthguard.model.samples import JobReport
from tests.clusters.browser import chromium
from tests.controller.rig import running
from tests.web.support import feed
from tests.web.test_browser import HOSTILE, TOKENS, visiting


def work(rig):
    rig.controller.job_reconcilers["fake"] = SimpleNamespace(pending=[PendingJob("vision", 16, 2)], error=None)
    signals, jobs = {"util": 1, "sm_active": 0.75}, [Job("1", "vision")] * 4 + [Job("2", HOSTILE)] * 3 + [Job("3")]
    gpus = [Gpu(f"GPU-gpu1-{at}", at, model="H100", signals=signals, jobs=[job]) for at, job in enumerate(jobs)]
    for _ in range(10):
        feed(rig, Report("gpu1", "boot", gpus=gpus), after=60)
        rig.controller.core._engine.ingest_job(
            JobReport("1", {"parameters": 7e9, "tokens_per_second": 4e4}), rig.clock()
        )


async def test_the_route_filters_and_refuses(tmp_path):
    async with running(tmp_path) as rig:
        work(rig)
        (team,) = (await rig.get("/v1/usage?team=vision&from=2020-01-01"))["teams"]
        assert (team["allocated"], team["effective"], team["pending"]) == (4, 3, 16)
        assert (await rig.get("/v1/usage?to=1d"))["covered_seconds"] == 0
        for query in ("from=soon", "from=1d&to=2d", "from=2999-01-01", "to=2026-13-01"):
            assert await rig.status_of(f"/v1/usage?{query}") == 400
        assert 'healthguard_team_gpus_effective{cluster="train",team="vision"} 3.0' in await rig.get("/metrics")


async def test_the_route_needs_a_token(tmp_path):
    async with running(tmp_path, tokens=TOKENS) as rig:
        assert await rig.status_of("/v1/usage") == 401


@pytest.mark.servers
async def test_the_page_shows_teams_as_text(tmp_path):
    async with chromium() as browser, visiting(browser, tmp_path) as (rig, page):
        work(rig)
        await page.get_by_role("link", name="Usage").click()
        cells = page.locator("tr", has=page.get_by_role("rowheader", name="vision")).locator("td")
        await expect(cells).to_contain_text(["4", "3", "100%", "0", "0", "42.5%", "16"])
        await expect(page.get_by_role("rowheader", name=HOSTILE)).to_be_visible()
        async with page.expect_request("**/v1/usage?from=30d"):
            await page.get_by_label("Period").select_option("30d")
