"""The playground in a headless browser, against the real server."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import requests
from browsers import BROWSER, browser_tab, visiting
from checkpoints import PROSE
from long_texts import FACT, QUESTION, TEXT
from paths import SUPPORT
from playwright.sync_api import expect
from serving import HEADSTART, launched, running_server, wait_until

from headstart.checkpoint.download_bar import DownloadBar
from headstart.progress import current_stage

KEY = "a-secret"
MARKUP = "<img src=x onerror=alert(1)><b>é世</b>"
PHONE = {"width": 390, "height": 720}
SLOWLY = "--plugin=user_code:slowly"

# A plugin whose import stops part of the way through a task, until the file `go` appears.
LOADING = """
import os, time
from headstart.progress import progress
with progress("Preloading /private/salaries.txt", 7000) as advance:
    advance(2800)
    while not os.path.exists("go"):
        time.sleep(0.01)
plugin = print
"""


@pytest.fixture(scope="module")
def served(tiny):
    with running_server(tiny, "--api-key", KEY, "--skim-model=bm25", SLOWLY, cwd=SUPPORT) as server:
        server.client.api_key = KEY
        yield server


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since a new one costs more than most of them."""
    with browser_tab() as opened:
        yield opened


@pytest.fixture
def page(tab, served):
    with visiting(tab, served.url) as opened:
        enter_key(opened, served.model)
        retype(opened, "Most tokens", "8")
        yield opened


def enter_key(page, model):
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.keyboard.type(KEY)
    page.keyboard.press("Tab")
    expect(page.get_by_label("Model", exact=True)).to_have_value(model)


def retype(page, label, keys):
    """For a number field, to which `fill` would append in Firefox."""
    page.get_by_label(label).press("ControlOrMeta+a")
    page.keyboard.type(keys)


def submit(page, text):
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    before = page.locator("article").count()
    submit(page, text)
    expect(page.locator("article[aria-busy=false]")).to_have_count(before + 1)
    return page.locator("article").last


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def constrain(page, kind, text):
    page.locator("#constraint-kind").select_option(kind)
    page.get_by_label("The constraint").fill(text)


def add_to_requests(page, **fields):
    """Each request for an answer also waits for `window.gate`, and is noted in `window.sent`."""
    script = """(fields) => {
        const real = (window.realFetch ??= fetch);
        window.fetch = async (path, options) => {
            if (!path.endsWith("completions")) return real(path, options);
            window.sent = { ...JSON.parse(options.body), ...fields };
            await window.gate;
            return real(path, { ...options, body: JSON.stringify(window.sent) });
        };
    }"""
    page.evaluate(script, fields)


def slow_down(page):
    add_to_requests(page, logits_processors=["slowly"] * 4, ignore_eos=True, max_tokens=900)


def run_copied(page, turn, language):
    """Pastes the turn's code, runs it, and returns the answer that it prints."""
    turn.get_by_text(f"Copy as {language}").click()
    expect(turn.locator(f"[data-copy={language.lower()}]")).to_have_text("Copied")
    box = page.get_by_label("Your message")
    box.fill("")
    box.press("ControlOrMeta+v")
    expect(box).not_to_be_empty()
    code = box.input_value()
    assert KEY not in code
    printed = subprocess.check_output(
        ["sh" if language == "curl" else sys.executable],
        input=code.encode(),
        env=os.environ | {"HEADSTART_API_KEY": KEY},
    ).decode()
    if language == "Python":
        return printed.removesuffix("\n")
    (choice,) = json.loads(printed)["choices"]
    return choice.get("text") or choice["message"]["content"]


def is_uncovered(locator):
    """Whether its last line is in the window, with nothing drawn over it."""
    return locator.evaluate("""(element) => {
        const { left, bottom } = [...element.getClientRects()].at(-1);
        return element.contains(document.elementFromPoint(left + 2, bottom - 4));
    }""")


def colour(locator):
    return locator.evaluate("element => getComputedStyle(element).color")


def test_a_document_is_prefilled_and_the_chat_goes_on(page, served):
    page.get_by_label("Document").fill(PROSE[:900])
    expect(page.get_by_role("status")).to_contain_text("tokens are ready")
    ready = int(page.get_by_role("status").text_content().split()[1])
    messages = [{"role": "user", "content": f"{PROSE[:900]}\n\n"}]
    for question in ("What is it?", "And then?"):
        messages[-1]["content"] += question
        turn = ask(page, question)
        options = {"model": served.model, "messages": messages, "max_tokens": 8, "temperature": 0}
        expected = served.client.chat.completions.create(**options).choices[0].message.content
        assert turn.locator(".answer").text_content() == expected
        phases = [each.split() for each in turn.locator(".phases li").all_text_contents()]
        assert [words[0] for words in phases] == ["queue", "cached", "prefill", "decode"]
        assert int(phases[1][1]) >= ready - 2
        expect(turn.locator(".figures")).to_contain_text("tokens/s")
        messages += [{"role": "assistant", "content": expected}, {"role": "user", "content": ""}]


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_output_stays_text_and_copies_as_code_that_runs(page, mode):
    page.get_by_label(mode, exact=True).check()
    retype(page, "Most tokens", "90")
    constrain(page, "choice", MARKUP)
    turn = ask(page, 'It\'s $HOME `a` \\ "b"')
    assert turn.locator(".answer").text_content() == MARKUP
    assert turn.locator("img, b").count() == 0
    assert run_copied(page, turn, "curl") == run_copied(page, turn, "Python") == MARKUP


def test_reasoning_is_shown_apart_from_the_answer(page):
    begun = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "<think>Hm"}]
    retype(page, "Most tokens", "40")
    constrain(page, "choice", "Yes")
    add_to_requests(page, messages=begun, continue_final_message=True, reasoning_budget=5)
    turn = ask(page, "Why?")
    expect(turn.locator(".reasoning p")).not_to_be_empty()
    assert turn.locator(".answer").text_content() == "Yes"


def open_file(page, content):
    with page.expect_file_chooser() as opening:
        button(page, "Open a file").click()
    opening.value.set_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": content})


@pytest.mark.parametrize(("mode", "encoding"), [("Chat", "utf-16"), ("Completion", "utf-8-sig")])
def test_a_file_is_skimmed_and_what_was_read_is_highlighted(page, served, mode, encoding):
    text = f"{MARKUP}\n\n{TEXT}"
    page.get_by_label(mode, exact=True).check()
    open_file(page, "café".encode("latin-1"))
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not Unicode text")
    open_file(page, text.replace("\n", "\r\n").encode(encoding))
    expect(page.get_by_label("Document")).to_have_value(text)
    retype(page, "Skim", "150")
    turn, passages = ask(page, QUESTION), page.get_by_label("What was read")
    options = {"prompt": QUESTION, "extra_body": {"documents": [text], "skim": 150}}
    skim = served.client.completions.create(model=served.model, **options).skim
    expected = [text[each["start"] : each["end"]] for each in skim["spans"]]
    assert passages.locator("mark").all_text_contents() == expected
    assert passages.text_content() == text
    expect(turn.locator(".skim")).to_contain_text(f"{skim['skipped_tokens']:,} tokens were skipped")
    expect(turn.locator(".phases li").first).to_contain_text("skim")
    assert run_copied(page, turn, "Python") == turn.locator(".answer").text_content()

    button(page, "Edit").click()
    button(page, "Show what was read").click()
    for _ in range(next(i for i, each in enumerate(expected) if FACT in each)):
        page.locator("#next-passage").click()
    expect(passages.locator("mark", has_text=FACT)).to_be_in_viewport()
    submit(page, "Summarize the text.")
    expect(page.get_by_role("alert")).to_contain_text("It was not skimmed")
    page.get_by_label("Document").fill("Short.")
    expect(button(page, "Show what was read")).to_be_hidden()
    expect(ask(page, QUESTION).locator(".skim")).to_contain_text(re.compile("Read whole.*budget"))


def test_probabilities_by_mouse_and_by_keyboard(page, served):
    page.get_by_label("Completion").check()
    constrain(page, "regex", "[a-z]{4}")
    tokens, tooltip = ask(page, "An").locator(".answer span"), page.get_by_role("tooltip")
    options = {
        "prompt": "An",
        "temperature": 0,
        "logprobs": 5,
        "extra_body": {"guided_regex": "[a-z]{4}"},
    }
    expected = served.client.completions.create(model=served.model, **options).choices[0].logprobs
    first, *rest = expected.tokens  # the first may begin with a space that the text leaves out
    assert tokens.all_text_contents() == [first.lstrip(), *rest]
    surprise = float(tokens.first.evaluate("span => span.style.getPropertyValue('--surprise')"))
    assert surprise == pytest.approx(1 - 2.718281828 ** expected.token_logprobs[0])
    tokens.first.hover()
    assert tooltip.locator("span").count() == 2 * len(expected.top_logprobs[0])
    page.mouse.move(0, 0)
    page.get_by_label("Your message").focus()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert tooltip.locator(".chosen").first.text_content() == json.dumps(expected.tokens[1])


def test_a_sampled_answer_is_the_same_when_copied(page):
    constrain(page, "regex", "[a-z]{20}")
    retype(page, "Most tokens", "30")
    retype(page, "Temperature", "0.8")
    answers = []
    for _ in range(2):
        button(page, "Clear").click()
        turn = ask(page, "Hello")
        answers.append(turn.locator(".answer").text_content())
        assert run_copied(page, turn, "curl") == answers[-1]
    assert answers[0] != answers[1]


def test_curl_takes_a_request_that_is_too_long_for_an_argument(page):
    constrain(page, "json", '{"const": "it\'s $HOME"' + " " * 140_000 + "}")
    retype(page, "Most tokens", "30")
    assert json.loads(run_copied(page, ask(page, "Hello"), "curl")) == "it's $HOME"


def test_a_schema_keeps_its_order_and_no_token_has_no_time(page):
    fields = '"name": {"const": "a"}, "2024": {"const": 1}'
    rest = '"required": ["name", "2024"], "additionalProperties": false'
    constrain(page, "json", f'{{"type": "object", "properties": {{{fields}}}, {rest}}}')
    retype(page, "Most tokens", "500")
    assert list(json.loads(ask(page, "Hello").locator(".answer").text_content())) == [
        "name",
        "2024",
    ]
    retype(page, "Most tokens", "0")
    expect(ask(page, "Hello").locator(".figures")).to_have_text("reached the limit")


def test_a_bad_field_is_explained_in_the_users_text_until_it_is_changed(page):
    alert, box = page.get_by_role("alert"), page.get_by_label("Your message")
    for kind, text, words in (
        ("json", '{\n"a": 1,\n"b" 2}', 'not valid JSON at line 3, column 5."b" 2}'),
        ("json", "null", "must be a JSON object"),
        ("json", '{"type": "unheard"}', "cannot be enforced"),
        ("regex", r"(\d{4}", r"This regex cannot be used: unclosed group.(\d{4}"),
        ("regex", "", "Type a regex"),
        ("choice", " \n", "Type at least one choice"),
    ):
        constrain(page, kind, text)
        expect(alert).to_be_hidden()
        submit(page, "Hello")
        expect(alert).to_contain_text(words)
        expect(box).to_have_value("Hello")
    page.locator("#constraint-kind").select_option("")
    for label, keys in (("Most tokens", "1.5"), ("Most tokens", "1e"), ("Temperature", "-1")):
        retype(page, label, keys)
        submit(page, "Hello")
        expect(alert).to_contain_text(f"{label} must be")
        retype(page, label, "1")
        expect(alert).to_be_hidden()
    for key, words in (("a\u2013secret", "(U+2013)"), ("wrong", "refuses that API key")):
        page.get_by_label("API key").fill(key)
        submit(page, "Hello")
        expect(alert).to_contain_text(words)
        expect(box).to_have_value("Hello")
    page.get_by_label("API key").fill(KEY)
    expect(alert).to_be_hidden()
    assert page.locator("article").count() == 0


def test_a_document_that_is_too_long_and_a_conversation_that_is_full(page):
    alert, status = page.get_by_role("alert"), page.get_by_role("status")
    page.get_by_label("Document").fill(PROSE[:9000])
    too_long = re.compile(r"The document.* is too long.* takes 1,024")
    expect(status).to_contain_text(too_long)
    red = colour(status)
    submit(page, "Hi")
    expect(alert).to_contain_text(too_long)
    expect(status).to_be_empty()
    assert colour(alert) == red
    page.get_by_label("Document").fill(PROSE[:300])
    expect(status).to_contain_text("tokens are ready")
    expect(alert).to_be_hidden()
    assert colour(status) != red

    constrain(page, "regex", "[a-z ]{9000}")  # which cannot end sooner
    retype(page, "Most tokens", "2000")
    expect(ask(page, "Go on").locator(".figures")).to_contain_text("the context is full")
    submit(page, PROSE[:600])
    expect(alert).to_contain_text("The conversation is full")
    button(page, "Clear the conversation").click()
    expect(alert).to_be_hidden()
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_label("Your message")).to_have_value(PROSE[:600])


def test_the_turn_shows_at_once_and_nothing_typed_meanwhile_is_lost(page):
    box = page.get_by_label("Your message")
    add_to_requests(page)
    for is_refused, left in ((False, "Second one"), (True, "First\nSecond one")):
        constrain(page, "regex", "(" if is_refused else "a")
        page.evaluate("() => { window.gate = new Promise((open) => (window.openGate = open)) }")
        submit(page, "First")
        expect(page.locator("article[aria-busy=true] .question")).to_have_text("First")
        page.keyboard.type("Second\n")  # Enter sends nothing during an answer
        page.evaluate("openGate()")
        expect(button(page, "Send")).to_be_enabled()
        page.keyboard.type(" one")
        expect(box).to_have_value(left)
        expect(page.locator("article")).to_have_count(1)


def test_a_double_click_counts_once_and_escape_always_stops(page):
    turns = page.locator("article")
    page.get_by_label("Document").fill("A document")
    for blank in ("", " \n"):
        submit(page, blank)
        assert turns.count() == 0
    slow_down(page)
    page.get_by_label("Your message").fill("Hello")
    button(page, "Send").dblclick()
    expect(turns.locator(".answer span").nth(3)).to_be_attached()
    assert turns.get_attribute("aria-busy") == "true"
    page.get_by_label("Your message").fill("Again")
    button(page, "Stop").dblclick()
    expect(turns.locator(".figures")).to_contain_text("stopped")

    page.keyboard.press("Enter")
    turns.nth(1).locator(".answer span").first.hover()
    expect(page.get_by_role("tooltip")).to_be_visible()
    page.keyboard.press("Escape")
    expect(turns.nth(1).locator(".figures")).to_contain_text("stopped")

    add_to_requests(page, max_tokens=1)  # an answer that ends between the two clicks
    page.get_by_label("Completion").check()
    page.get_by_label("Your message").fill("An")
    button(page, "Send").click()
    expect(page.locator("article[aria-busy=false]")).to_have_count(3)
    button(page, "Send").dispatch_event("click", {"detail": 2})
    assert turns.count() == 3


@pytest.mark.parametrize("size", [PHONE, {"width": 700, "height": 500}], ids=["phone", "narrow"])
def test_the_newest_text_stays_in_view(page, size):
    constrain(page, "regex", r"([a-z]{1,4}\n){900}")
    retype(page, "Most tokens", "60")
    page.set_viewport_size(size)
    ask(page, "Hello")
    slow_down(page)
    submit(page, "And then?")
    turn = page.locator("article").nth(1)
    expect(turn.locator(".answer span").nth(15)).to_be_attached()
    wait_until(lambda: is_uncovered(turn.locator(".figures")))
    assert turn.get_attribute("aria-busy") == "true"
    button(page, "Stop").click()
    expect(turn.locator(".figures")).to_contain_text(re.compile("First token in.*stopped"))
    wait_until(lambda: is_uncovered(turn.locator(".figures")))
    assert is_uncovered(turn.locator(".answer"))
    assert is_uncovered(page.get_by_label("Your message"))
    expect(page.locator("#options summary")).to_contain_text("regex")
    extent = page.evaluate("[document.body.parentNode.scrollWidth, document.body.scrollHeight]")
    assert extent == [size["width"], size["height"]]

    submit(page, "More")  # but a reader who scrolls up is left there
    tokens = page.locator("article").nth(2).locator(".answer span")
    expect(tokens.nth(5)).to_be_attached()
    page.locator("#turns").evaluate("log => { log.scrollTop = 0 }")
    expect(tokens.nth(tokens.count() + 8)).to_be_attached()
    assert is_uncovered(page.locator(".question").first)


@pytest.mark.skipif("firefox" in BROWSER, reason="Firefox's driver cannot emulate a colour scheme")
def test_the_dark_colours(page):
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 19, 22)"
    page.emulate_media(color_scheme="light")


def test_coming_back_or_reloading_keeps_all_but_the_key(page, served):
    constrain(page, "regex", r"\d{4}")
    page.get_by_label("Document").fill("A document")
    answer = ask(page, "When?").locator(".answer").text_content()
    page.get_by_label("Your message").fill("A draft")
    page.goto(f"{served.url}/playground/icon.svg")
    for come_back in (lambda: page.go_back(wait_until="commit"), page.reload):
        come_back()
        expect(page.get_by_label("The constraint")).to_be_visible()
        expect(page.get_by_label("The constraint")).to_have_value(r"\d{4}")
        expect(page.get_by_label("Your message")).to_have_value("A draft")
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("API key").fill(KEY)
    add_to_requests(page)
    ask(page, "And then?")
    sent = page.evaluate("sent")
    assert sent["structured_outputs"] == {"regex": r"\d{4}"}
    contents = [message["content"] for message in sent["messages"]]
    assert contents == ["A document\n\nWhen?", answer, "And then?"]


def test_a_download_is_a_stage_of_loading():
    with DownloadBar(desc="private.safetensors", total=200, initial=50, disable=True) as bar:
        bar.update(30)
        assert current_stage() == ("Downloading", 40)
    assert current_stage() is None


@contextmanager
def loading_server(model, folder):
    """Yields its process and its port, before it is ready."""
    (folder / "loading.py").write_text(LOADING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port={port}", f"--api-key={KEY}", "--plugin=loading:plugin", SLOWLY
    with subprocess.Popen(
        [*HEADSTART, "serve", model, *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(SUPPORT)},
        stderr=subprocess.DEVNULL,
    ) as process:

        def is_listening():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening)
            yield process, port
        finally:
            process.kill()


def test_from_loading_to_a_crash_and_another_model(tab, served, tiny, tmp_path):
    with (
        loading_server(tiny, tmp_path) as (process, port),
        visiting(tab, url := f"http://127.0.0.1:{port}") as page,
    ):
        alert, model = page.get_by_role("alert"), page.get_by_label("Model", exact=True)
        expect(page.locator("#loading")).to_have_text("The model is loading. Preloading: 40%")
        expect(alert).to_be_hidden()
        reply = requests.get(f"{url}/v1/models", timeout=20)
        assert reply.json()["loading"] == {"stage": "Preloading", "percent": 40}
        assert not re.search(f"salaries|7000|{served.model}", reply.text)
        for path, status in (("/", 503), ("/playground/main.js", 200)):
            early, usual = (requests.get(each + path, timeout=20) for each in (url, served.url))
            assert (early.status_code, early.content) == (status, usual.content)
            for name in ("Content-Security-Policy", "X-Content-Type-Options", "Content-Type"):
                assert early.headers[name] == usual.headers[name]
        assert "loading" in requests.get(f"{url}/playground/__init__.py", timeout=20).json()

        (tmp_path / "go").touch()
        enter_key(page, served.model)
        expect(page.locator("#loading")).to_be_hidden()
        page.get_by_label("Document").fill("A document")
        slow_down(page)
        submit(page, "Hello")
        expect(page.locator(".answer span").first).to_be_attached()
        process.kill()
        expect(alert).to_contain_text("The server cannot be reached")
        expect(page.locator("article")).to_contain_text("The connection was lost")

        other = shutil.copytree(tiny, tmp_path / "other")
        with launched(other, f"--port={port}", f"--api-key={KEY}") as second:
            expect(model).to_have_value(second.model)
            expect(alert).to_contain_text(f"no longer has {served.model}")
            add_to_requests(page, max_tokens=4)
            button(page, "Retry").click()
            expect(page.locator("article .phases")).to_contain_text("decode")
            expect(alert).to_be_hidden()
            assert page.evaluate("sent.messages") == [
                {"role": "user", "content": "A document\n\nHello"}
            ]


def test_a_model_that_went_unnoticed_is_replaced_and_the_text_kept(page, served):
    model = page.get_by_label("Model", exact=True)
    model.evaluate("select => { select.options[0].value = 'gone' }")  # as after a quick restart
    submit(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(f"next message goes to {served.model}")
    expect(page.get_by_label("Your message")).to_have_value("Hello")
    expect(ask(page, "Hello").locator(".figures")).to_contain_text("First token")


@pytest.mark.parametrize("kinds", [("embed", "generate", "rerank"), ("embed",)])
def test_only_a_model_that_generates_is_offered(tab, served, kinds):
    cards = [{"id": kind, "kind": kind, "max_model_len": 256} for kind in kinds]
    tab.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    try:
        with visiting(tab, served.url) as page:
            if "generate" in kinds:
                expect(page.locator("#model option")).to_have_text(["generate"])
            else:
                expect(page.get_by_role("alert")).to_contain_text("None of them generates text")
    finally:
        tab.unroute("**/v1/models")
