"""A headless browser that talks to loopback only. TEST_BROWSER=firefox-esr chooses Firefox."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright
from serving import need

BROWSER = os.environ.get("TEST_BROWSER", "chromium")

_QUIET_CHROMIUM = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_QUIET_FIREFOX = {
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "app.normandy.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
}


@contextmanager
def browser_tab():
    need(BROWSER)
    expect.set_options(timeout=20_000)
    path = shutil.which(BROWSER)
    with sync_playwright() as playwright:
        if "firefox" in BROWSER:  # this channel drives a stock Firefox, over WebDriver BiDi
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=_QUIET_FIREFOX
            )
        else:
            browser = playwright.chromium.launch(executable_path=path, args=_QUIET_CHROMIUM)
        yield browser.new_page()


@contextmanager
def visiting(page, url):
    """With nothing stored. The page may fetch from nowhere else, and no script may fail."""
    asked, errors = [], []
    listeners = {
        "request": lambda request: asked.append(request.url),
        "pageerror": lambda error: errors.append(error),
    }
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(f"{url}/playground/icon.svg")
    page.evaluate("sessionStorage.clear()")
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(url)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not errors
    assert all(each.startswith(url) for each in asked)
