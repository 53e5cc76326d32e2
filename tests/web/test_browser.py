"""Headless Chromium on the page of a real controller. Each test also fails on a console error or an outside request."""

from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
import pytest_asyncio
from playwright.async_api import expect

from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.model.report import Process
from tests.clusters.browser import chromium
from tests.controller.rig import NAMES, running, until
from tests.web.support import fallen, feed, report

pytestmark = [pytest.mark.servers, pytest.mark.asyncio(loop_scope="module")]
expect.set_options(timeout=30_000)
TOKENS = Tokens(b"a secret for the page")
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>"
PAINTED = """(name) => {
  const canvas = document.querySelector("canvas"), probe = new OffscreenCanvas(1, 1).getContext("2d");
  probe.fillStyle = getComputedStyle(canvas).getPropertyValue(name);
  probe.fillRect(0, 0, 1, 1);
  const pixels = (pen, { width, height }) => new Uint32Array(pen.getImageData(0, 0, width, height).data.buffer);
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  return pixels(copy, canvas).includes(pixels(probe, probe.canvas)[0]);
}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@asynccontextmanager
async def visiting(browser, folder, at="", tokens=None, tolerated=(), width=1300):
    async with running(folder, tokens=tokens) as rig, await browser.new_context() as context:
        feed(rig, *map(report, NAMES))
        page, home, problems, urls = await context.new_page(), str(rig.client.make_url("/")), [], []
        await page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda request: urls.append(request.url))
        await page.goto(home + at)
        yield rig, page
        assert [one for one in problems if not any(word in one for word in tolerated)] == []
        assert [url for url in urls if not url.startswith(home) or "eyJ" in url] == []


async def sign_in(page, token):
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Sign in").click()


async def command(page, verb, reason):
    await page.get_by_role("button", name=verb, exact=True).click()
    await page.get_by_label("Reason").fill(reason)
    await page.get_by_label("Reason").press("Enter")
    await expect(page.locator("dialog")).to_be_hidden()


def card(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


async def test_a_viewer_signs_in_sees_and_cannot_act(browser, tmp_path):
    async with visiting(browser, tmp_path, "#/node/gpu2", TOKENS, tolerated=["401", "403"]) as (rig, page):
        await sign_in(page, "nonsense")
        await expect(page.get_by_text("That token was refused")).to_be_visible()
        await sign_in(page, TOKENS.issue(Role.VIEWER, "vic"))
        await expect(page.get_by_text("need an operator's token")).to_be_visible()
        await page.reload()
        await expect(page.locator("tbody tr")).to_have_count(8)
        await expect(page.get_by_role("button", name="Hold")).to_have_count(0)
        hold = "import('./web/api.js').then(({ask}) => ask('v1/hold', {nodes: 'gpu2'})).catch((error) => error.status)"
        assert (await page.evaluate(hold), rig.scheduler.out()) == (403, [])
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length + localStorage.length + document.cookie.length") == 0


async def test_an_operator_holds_releases_and_silences_from_a_phone(browser, tmp_path):
    async with visiting(browser, tmp_path, "#/node/gpu2", TOKENS, width=380) as (rig, page):
        await sign_in(page, TOKENS.issue(Role.OPERATOR, "ana"))
        await command(page, "Hold", "new cables")
        await until(lambda: rig.scheduler.out() == ["gpu2"])
        await expect(card(page, "Timeline")).to_contain_text("new cables")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 380
        await command(page, "Release", "done")
        await until(lambda: not rig.scheduler.out())
        await command(page, "Silence", "known")
        log = [(one.command, one.who, one.why) for one in rig.controller.core._commands.log]
        assert log == [("silence", "ana", "known"), ("release", "ana", "done"), ("hold", "ana", "new cables")]
        assert rig.controller.core._engine.fleet.find("gpu2").record.silence.until == rig.clock() + 7200


async def test_the_fleet_is_live_and_says_when_it_is_not(browser, tmp_path):
    async with visiting(browser, tmp_path, tolerated=["ERR_CONNECTION", "ERR_EMPTY"]) as (rig, page):
        await expect(page.locator(".tiles")).to_contain_text("3 healthy")
        assert not await page.evaluate(PAINTED, "--unhealthy")
        feed(rig, report("gpu2", events=fallen(3)))
        await expect(card(page, "Open incidents")).to_contain_text("Xid 79")
        await expect(card(page, "Limit")).to_contain_text("1 of 3")
        assert await page.evaluate(PAINTED, "--unhealthy")
        await page.get_by_label("Needs attention").check()
        await expect(page.locator(".shown")).to_contain_text("1 shown")
        for key in ["ArrowDown", *["ArrowRight"] * 3]:
            await page.locator("canvas").press(key)
        await expect(page.locator(".tip")).to_contain_text("gpu2 · GPU 3 · unhealthy")
        await page.locator("canvas").press("Enter")
        await expect(card(page, "Findings")).to_contain_text("fatal-xid")
        await expect(card(page, "What brings it back")).to_be_visible()
        await rig.client.server.close()
        await expect(page.get_by_role("alert")).to_contain_text("The controller is not answering")


async def test_one_slow_card_among_eight_stands_out(browser, tmp_path):
    async with visiting(browser, tmp_path) as (rig, page):
        idle = {at: {"sm_clock": 345} for at in range(8)}
        feed(rig, report("gpu1", odd=idle), report("gpu3", odd={5: {"sm_clock": 1700}, 6: {"sm_clock": 1965}}))
        await page.get_by_label("Colour by").select_option("sm_clock")
        await expect(card(page, "Stands out").locator("li")).to_have_text(
            "▼ gpu3 GPU 51,700 MHz, where its node has 1,980 MHz"
        )
        assert await page.evaluate(PAINTED, "--apart-0")
        await page.get_by_label("Against its node").uncheck()
        await expect(page.locator(".legend")).to_contain_text("345 MHz")


async def test_a_node_plots_the_signal_behind_its_finding(browser, tmp_path):
    async with visiting(browser, tmp_path, "#/node/gpu1") as (rig, page):
        for minute in range(20):
            feed(rig, report("gpu1", odd={6: {"ecc_correctable": 100 * minute}}), after=60)
        await expect(page.locator("text.threshold")).to_have_text("correctable-ecc-rate: > 1,000")
        await expect(page.locator("path.trace")).to_have_count(8)
        await expect(page.locator("text.flagged")).to_have_text("GPU 6")
        await expect(page.locator("svg .mark.opened")).to_have_count(1)
        await page.get_by_label("Signal").select_option("temperature")
        await expect(page.locator("text.threshold").first).to_contain_text("overheating")


async def test_hostile_text_stays_text(browser, tmp_path):
    async with visiting(browser, tmp_path) as (rig, page):
        name = "<script>"
        hostile = report(name, job=HOSTILE, events=fallen(0, HOSTILE))
        hostile.gpus[1].processes, hostile.gpus[1].model = [Process(7, f"process {HOSTILE}")], HOSTILE
        feed(rig, hostile)
        await card(page, "Open incidents").get_by_role("link", name=name).click()
        assert page.url.endswith(quote(name))
        await expect(page.locator("h1")).to_have_text(name)
        await expect(card(page, "GPUs")).to_contain_text(f"process {HOSTILE}")
        await expect(card(page, "Findings")).to_contain_text(HOSTILE)
        await expect(page.get_by_text("No command can name this node")).to_be_visible()
        assert await page.locator("main script, main img").count() == 0
        await page.evaluate("location.hash = '#/node/gpu1'")
        await command(page, "Hold", HOSTILE)
        await expect(card(page, "Timeline")).to_contain_text(HOSTILE)
        assert await page.locator("main script, main img").count() == 0


async def test_a_fleet_of_16384_nodes(browser, tmp_path):
    async with visiting(browser, tmp_path, "#/node/gpu1") as (rig, page):
        await expect(page.locator("tbody tr")).to_have_count(8)
        feed(rig, *(report(f"n{number}") for number in range(16_380)), report("n99999", odd={4: {"sm_clock": 1400}}))
        await page.get_by_role("link", name="Fleet").click()
        await expect(page.locator(".shown")).to_have_text("16,384 nodes, 131,072 GPUs")
        assert await page.evaluate("document.querySelector('canvas').height") <= 800
        assert await page.locator("main *").count() < 500
        await page.get_by_label("Colour by").select_option("sm_clock")
        await expect(card(page, "Stands out")).to_contain_text("n99999 GPU 4")
        assert not await page.evaluate(PAINTED, "--apart-0")
        await page.locator("canvas").press("ArrowDown")
        await page.locator("canvas").press("End")
        await expect(page.locator(".tip")).to_contain_text("n99999")
        assert await page.evaluate(PAINTED, "--apart-0")
        await page.get_by_label("Find a node").fill("n1637")
        await expect(page.locator(".shown")).to_contain_text("11 shown")


async def test_the_map_keeps_its_own_names_while_a_newer_layout_has_no_columns(browser, tmp_path):
    async with visiting(browser, tmp_path) as (rig, page):
        await expect(page.get_by_text("3 nodes, 24 GPUs")).to_be_visible()
        fleet, layout, asked = await rig.get("/v1/fleet"), await rig.get("/v1/fleet/layout"), []

        async def newer(route):
            await route.fulfill(json=layout | {"version": 2, "names": ["other", *layout["names"][1:]]})
            asked.append(route)

        await page.route("**/v1/fleet/layout", newer)
        await page.route("**/v1/fleet?*", lambda route: route.fulfill(json=fleet | {"layout": 1}))
        await until(lambda: len(asked) > 1)
        await page.locator("canvas").press("ArrowDown")
        await page.locator("canvas").press("Enter")
        await expect(page.get_by_role("heading", name="gpu1", exact=True)).to_be_visible()
        await page.unroute_all(behavior="ignoreErrors")


async def test_a_wild_value_of_a_flag_does_not_flood_the_plot_with_grid_lines(browser, tmp_path):
    async with visiting(browser, tmp_path) as (rig, page):
        trace = await rig.get("/v1/nodes/gpu1/trace")
        trace["signal"]["unit"], trace["lines"][0]["values"][-1] = "flag", 2000
        await page.route("**/trace?*", lambda route: route.fulfill(json=trace))
        await page.evaluate("location.hash = '#/node/gpu1'")
        await expect(page.locator("line.grid").first).to_be_attached()
        assert await page.locator("line.grid").count() < 10
        await page.unroute_all(behavior="ignoreErrors")
