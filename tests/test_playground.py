"""The playground in headless Chromium, against the real server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import PROSE
from playwright.sync_api import expect, sync_playwright
from serving import need, running_server

KEY = "a-secret"
MARKUP = "<img src=x onerror=alert(1)><b>é世</b>"
QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"


@pytest.fixture(scope="module")
def served(tiny):
    with running_server(
        tiny, "--api-key", KEY, "--plugin=user_code:slowly", cwd=Path(__file__).parent
    ) as server:
        server.client.api_key = KEY
        yield server


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, served):
    """Past the key, by keyboard. Nothing may be fetched from elsewhere, and no script may fail."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        opened, asked, errors = context.new_page(), [], []
        opened.on("request", lambda request: asked.append(request.url))
        opened.on("pageerror", lambda error: errors.append(error))
        opened.goto(served.url)
        expect(opened.get_by_role("alert")).to_contain_text("needs an API key")
        opened.keyboard.type(KEY)
        opened.keyboard.press("Tab")
        expect(opened.get_by_label("Model")).to_have_value(served.model)
        opened.get_by_label("Most tokens").fill("8")
        yield opened
    assert not errors
    assert all(url.startswith(served.url) for url in asked)


def ask(page, text):
    before = page.locator("article").count()
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("article[aria-busy=false]")).to_have_count(before + 1)
    return page.locator("article").last


def test_a_document_is_read_ahead_and_the_chat_goes_on(page, served):
    page.get_by_label("Document").fill(PROSE[:900])
    expect(page.get_by_role("status")).to_contain_text("tokens are ready")
    ready = int(page.get_by_role("status").text_content().split()[2])
    messages = [{"role": "user", "content": f"{PROSE[:900]}\n\n"}]
    for question in ("What is it?", "And then?"):
        messages[-1]["content"] += question
        turn = ask(page, question)
        options = {"model": served.model, "messages": messages, "max_tokens": 8, "temperature": 0}
        expected = served.client.chat.completions.create(**options).choices[0].message.content
        assert turn.locator(".answer").text_content() == expected
        phases = [each.split() for each in turn.locator(".phases li").all_text_contents()]
        assert [words[0] for words in phases] == ["queue", "cached", "read", "decode"]
        assert int(phases[1][1]) >= ready - 2
        expect(turn.locator(".figures")).to_contain_text("tokens/s")
        messages += [{"role": "assistant", "content": expected}, {"role": "user", "content": ""}]


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_output_stays_text_and_copies_as_code_that_runs(page, mode):
    page.get_by_label(mode, exact=True).check()
    page.get_by_label("Most tokens").fill("90")
    page.locator("#constraint-kind").select_option("choice")
    page.get_by_label("The constraint").fill(MARKUP)
    turn = ask(page, 'It\'s $HOME `a` \\ "b"')
    assert turn.locator(".answer").text_content() == MARKUP
    assert turn.locator("img, b").count() == 0

    printed = []
    for language, shell in (("curl", "sh"), ("Python", sys.executable)):
        turn.get_by_text(f"Copy as {language}").click()
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        variables = os.environ | {"HEADSTART_API_KEY": KEY}
        printed.append(
            subprocess.run(
                [shell, "-c", code], env=variables, capture_output=True, text=True
            ).stdout
        )
    (choice,) = json.loads(printed[0])["choices"]
    assert (choice.get("text") or choice["message"]["content"]) == printed[1].strip() == MARKUP


def test_probabilities_by_mouse_and_by_keyboard(page, served):
    page.get_by_label("Completion").check()
    page.locator("#constraint-kind").select_option("regex")
    page.get_by_label("The constraint").fill("[a-z]{4}")
    tokens, tooltip = ask(page, "An").locator(".answer span"), page.get_by_role("tooltip")
    options = {
        "prompt": "An",
        "temperature": 0,
        "logprobs": 5,
        "extra_body": {"guided_regex": "[a-z]{4}"},
    }
    expected = served.client.completions.create(model=served.model, **options).choices[0].logprobs
    assert tokens.all_text_contents() == expected.tokens
    surprise = float(tokens.first.evaluate("span => span.style.getPropertyValue('--surprise')"))
    assert surprise == pytest.approx(1 - 2.718281828 ** expected.token_logprobs[0])
    tokens.first.hover()
    assert tooltip.locator("span").count() == 2 * len(expected.top_logprobs[0])
    page.mouse.move(0, 0)
    page.get_by_label("Your message").focus()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert tooltip.locator(".chosen").first.text_content() == json.dumps(expected.tokens[1])


def test_a_refusal_is_shown_and_keeps_what_was_typed(page):
    page.locator("#constraint-kind").select_option("json")
    for schema, words in (("{", "not valid JSON"), ('{"type": "unheard"}', "cannot be enforced")):
        page.get_by_label("The constraint").fill(schema)
        page.get_by_label("Your message").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Your message")).to_have_value("Hello")


def test_stopping_on_a_phone_in_the_dark(page):
    def slowed(route):
        slow = {"logits_processors": ["slowly"], "ignore_eos": True}
        route.continue_(post_data=json.dumps(route.request.post_data_json | slow))

    page.route("**/v1/chat/completions", slowed)
    page.get_by_label("Most tokens").fill("1000")
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.get_by_label("Your message").fill("Hello")
    page.get_by_role("button", name="Send").click()
    page.locator("article").wait_for()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 19, 22)"
