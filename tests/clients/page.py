"""Drives the web page in Chromium: `page.py BERTH SCENARIO`, with a daemon running."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect, sync_playwright

BERTH, SCENARIO = sys.argv[1:]
# Generous, since it only ends a failure.
TIMEOUT_MS = 90_000
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP foreign.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def berth(*arguments, stdin=""):
    done = subprocess.run([BERTH, *arguments], input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


def apply(*records):
    berth("apply", "-f", "-", stdin="".join(f"---\n{json.dumps(record)}\n" for record in records))


def conversation(name, labels=None, **spec):
    metadata = {"name": name, "labels": labels or {}}
    spec = {"platform": "slack", **spec}
    return {"apiVersion": "berth/v1", "kind": "Conversation", "metadata": metadata, "spec": spec}


LINK = berth("dashboard").split()[0]
ORIGIN, TOKEN = LINK.split("/#token=")
API = f"{ORIGIN}/apis/berth/v1"
SIGNED = {"Authorization": f"Bearer {TOKEN}"}


def runtime(page, **changes):
    """The Runtime's spec, after another client's changes."""
    answer = page.request.patch(f"{API}/runtimes/default", headers=SIGNED, data={"spec": changes})
    return answer.json()["spec"]


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def visit(page, tab):
    page.goto(LINK)
    link(page, tab).click()


def only_a_link_signs_in(page):
    page.goto(ORIGIN)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.request.get(f"{API}/conversations").status == 401

    page.goto(LINK)
    expect(region(page, "Slots")).to_contain_text("0 of 8 in use")
    assert TOKEN not in page.url
    assert not page.context.cookies()
    page.reload()
    expect(region(page, "Slots")).to_be_visible()

    page.goto(f"{ORIGIN}/#token=wrong")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def other_origins_and_hosts_are_refused(page):
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Blank)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    other = f"http://127.0.0.1:{server.server_port}"
    read = "([url, headers]) => fetch(url, {headers}).then((answer) => answer.status, () => 'refused')"
    for origin, in_browser, status in [(ORIGIN, 200, 200), (other, "refused", 403)]:
        page.goto(origin)
        assert page.evaluate(read, [f"{API}/conversations", SIGNED]) == in_browser
        # The daemon refuses by itself, and does not count on the browser.
        assert page.request.get(f"{API}/conversations", headers={**SIGNED, "Origin": origin}).status == status
    assert page.goto(LINK.replace("127.0.0.1", "foreign.test")).status == 403


def changes_show_live(page):
    runtime(page, maxRunning=1, defaults={"limits": {"pids": 99}})
    page.goto(LINK)
    expect(region(page, "Slots")).to_contain_text("0 of 1 in use")
    apply(conversation("two"), conversation("unbuilt", image="absent:latest"))
    expect(region(page, "Images")).to_contain_text("ImageMissing")
    expect(region(page, "Images").locator(".remedy")).to_be_visible()

    first = berth("run", "one", "-d", "--", "sleep", "900")
    expect(region(page, "Slots")).to_contain_text("oneBusy")
    expect(region(page, "Containers")).to_contain_text("of 99")
    berth("run", "two", "-d", "--", "true")
    expect(region(page, "Queue")).to_contain_text("two")

    assert page.request.post(f"{API}/runs/{first}/kill", headers=SIGNED, data="{}").ok
    expect(region(page, "Slots")).to_contain_text("twoIdle · stops in")
    expect(page.get_by_role("img", name="Evicted: 1")).to_be_visible()
    expect(region(page, "Queue")).to_contain_text("Nothing is waiting")

    link(page, "Conversations").click()
    expect(link(page, "unbuilt")).to_be_visible()
    berth("delete", "conversation/unbuilt")
    expect(link(page, "unbuilt")).to_have_count(0)


def a_lost_watch_resumes_or_lists_again(page):
    watches = "**/conversations?watch=*"
    page.route(watches, lambda route: route.abort())
    page.route("**/health", lambda route: route.abort())
    visit(page, "Conversations")
    expect(link(page, "one")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")

    # No watch gets through, so only a new list can show this.
    apply(conversation("listed"))
    page.route(watches, lambda route: route.fulfill(body='{"type":"ERROR","object":{"code":410}}\n'), times=1)
    expect(link(page, "listed")).to_be_visible()

    apply(conversation("missed"))
    page.unroute_all()
    expect(link(page, "missed")).to_be_visible()
    expect(page.get_by_text("does not answer")).to_have_count(0)


def three_windows_share_the_browsers_connections(page):
    windows = [page, page.context.new_page(), page.context.new_page()]
    for window in windows:
        visit(window, "Conversations")
    apply(conversation("two"))
    for window in windows:
        expect(link(window, "two")).to_be_visible()


def markup_shows_as_text(page):
    def shows_text(place, times=1):
        expect(place.get_by_text(MARKUP)).to_have_count(times)
        expect(page.locator("img, b")).to_have_count(0)

    apply(conversation("odd", {"note": MARKUP}, id=MARKUP))
    run = berth("run", "odd", "-d", "--", "echo", MARKUP)

    # The daemon words events itself, so this one is added to its answer.
    def with_markup(route):
        listed = route.fetch().json()
        event = {"time": "2020-01-01T00:00:00Z", "type": "Normal", "reason": "Evicted", "message": MARKUP}
        listed["items"].append({**event, "metadata": {"name": "odd"}, "object": "conversation/odd"})
        route.fulfill(json=listed)

    page.route(lambda url: url.rstrip("?").endswith("/events"), with_markup)
    page.goto(LINK)
    shows_text(region(page, "Wakes and evictions").get_by_role("list"))
    link(page, "Conversations").click()
    shows_text(page.get_by_role("row").filter(has_text="slack"), times=2)
    link(page, "odd").click()
    shows_text(region(page, "About"), times=2)
    shows_text(region(page, "Events"))
    shows_text(region(page, "Runs"))
    expect(region(page, "Access")).to_contain_text("Proxy to every public host")
    link(page, run).click()
    shows_text(region(page, "Output"))


def the_keyboard_is_enough(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    apply(conversation("two"))
    # As on a fresh install, the form has to declare the Runtime.
    declared = runtime(page)
    berth("delete", "runtime/default")
    page.goto(LINK)
    press("Tab", "Tab", "Tab", "Enter")
    expect(page.get_by_role("heading", name="Settings")).to_be_focused()
    expect(page.get_by_label("Slots")).to_be_enabled()
    press("Tab", "5", "Enter")
    expect(page.get_by_role("button", name="Save")).to_be_focused()
    press("Enter")
    expect(page.get_by_text("Saved.", exact=True)).to_be_visible()
    assert runtime(page) == {"maxRunning": 5}
    runtime(page, **declared)

    press("/", "s", "l")
    expect(page.get_by_role("searchbox")).to_have_value("sl")
    expect(page.get_by_role("status")).to_have_text("2 conversations")
    expect(page.get_by_role("cell", name="Stopped")).to_have_count(2)
    press(*["Tab"] * 5)
    expect(link(page, "two")).to_be_focused()
    # Waking moves it to the top, and the focus goes along.
    berth("run", "two", "--", "true")
    expect(page.get_by_role("row").nth(1)).to_contain_text("stops in")
    press("Enter")
    expect(page.get_by_role("heading", name="two")).to_be_focused()


def settings_are_checked_previewed_and_saved(page):
    before = runtime(page, defaults={"env": {"KEPT": "yes"}})
    berth("run", "one", "--", "true")
    visit(page, "Settings")
    preview, save = (page.get_by_role("button", name=name) for name in ["Preview", "Save"])
    processes = page.get_by_label("Processes")
    processes.fill("3")
    preview.click()
    expect(processes).to_have_accessible_description(re.compile("not a whole number from 16"))
    expect(save).to_be_disabled()

    processes.fill("64")
    page.get_by_label("Admins").fill("slack:U1\n")
    page.get_by_label("Host home").select_option("true")
    preview.click()
    expect(region(page, "Preview")).to_contain_text("Widens access: adds the admin slack:U1")
    expect(region(page, "Preview")).to_contain_text(re.compile("Recreates 1 (stopped )?container"))
    assert runtime(page) == before

    theirs = runtime(page, maxRunning=2)
    save.click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was saved")
    assert runtime(page) == theirs

    expect(page.get_by_label("Slots")).to_have_value("2")
    preview.click()
    save.click()
    expect(page.get_by_role("status")).to_have_text("Saved.")
    defaults = {**theirs["defaults"], "limits": {"pids": 64}}
    assert runtime(page) == {**theirs, "admins": ["slack:U1"], "adminHostHome": True, "defaults": defaults}


def settings_from_a_file_are_read_only(page):
    visit(page, "Settings")
    expect(page.get_by_text("A file in the watched folder manages")).to_be_visible()
    expect(page.get_by_label("Slots")).to_have_value("3")
    expect(page.locator("form :is(input, select, textarea, button):enabled")).to_have_count(0)


def ten_thousand_conversations_are_searched(page):
    apply(*(conversation(f"channel-{n:04}", {"team": f"t{n % 100:02}"}) for n in range(9_999)))
    summary = page.get_by_role("status")
    started = time.monotonic()
    visit(page, "Conversations")
    expect(summary).to_have_text("10,000 conversations · page 1 of 200")
    print(f"listed in {time.monotonic() - started:.2f} s")
    assert page.locator("*").count() < 1000

    page.get_by_role("button", name="Next").click()
    expect(link(page, "channel-0050")).to_be_visible()
    search = page.get_by_role("searchbox")
    search.fill("TEAM=t42 channel-99")
    expect(summary).to_have_text("1 conversation")
    expect(link(page, "channel-9942")).to_be_visible()
    timed = """(input) => {
        const started = performance.now();
        input.value = "channel-7";
        input.dispatchEvent(new Event("input"));
        document.body.getBoundingClientRect();
        return performance.now() - started;
    }"""
    print(f"searched and laid out in {search.evaluate(timed):.0f} ms")


with sync_playwright() as playwright:
    expect.set_options(timeout=TIMEOUT_MS)
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    tab = playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_context().new_page()
    tab.context.set_default_timeout(TIMEOUT_MS)
    faults = []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    globals()[SCENARIO](tab)
    assert not faults, faults
