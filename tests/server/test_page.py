"""The chat page in Chromium, at the size of a phone."""

import shutil

import pytest
from assistants import speak
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    chromium = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context(
        viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True
    ) as context:
        opened = context.new_page()
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_the_switch_changes_the_guessing_and_not_the_answer(page, hosted, model):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(hosted.url)
    expect(page.locator("#model")).to_have_text(model.name)
    say(page, "Say the word.")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    answer = page.locator(".drafts").text_content()
    assert answer == model.generate("Say the word.", max_tokens=None).text

    page.get_by_role("button", name="New chat").click()
    page.get_by_role("switch").uncheck()
    say(page, "Say the word.")
    expect(page.locator(".speed")).to_contain_text("· 0 of")
    assert page.locator(".drafts").text_content() == answer
    assert page.locator(".drafts mark").count() == 0
    assert all(url.startswith(hosted.url) for url in fetched)


def test_text_stays_text_and_guesses_are_coloured(page, host, puppet):
    puppet.script = [MARKUP, "guessed", "w" * 300]
    puppet.release.set()
    page.goto(host(puppet).url)
    say(page, MARKUP)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".assistant")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Drafts").click()
    expect(page.locator(".drafts mark")).to_have_text("guessed")
    expect(page.locator(".drafts")).to_be_visible()
    assert page.locator("#log img, #log b").count() == 0
    for box in ("html", "#log"):
        assert page.locator(box).evaluate("box => box.scrollWidth") <= 360
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


def test_stop_cancels_and_the_chat_goes_on(page, host, puppet):
    page.goto(host(puppet).url)
    say(page, "one")
    expect(page.locator(".assistant")).to_have_text("Hello")
    page.get_by_role("button", name="Stop").click()
    assert puppet.calls[0]["ended"].wait(10)
    puppet.release.set()
    page.get_by_role("switch").uncheck()
    say(page, "two")
    expect(page.locator(".speed").nth(1)).to_contain_text("tokens/s")
    assert [m["content"] for m in puppet.calls[1]["prompt"]] == ["one", "Hello", "two"]
    assert [call["speculate"] for call in puppet.calls] == ["auto", "off"]


def test_the_page_asks_for_the_key_and_hands_a_refused_message_back(page, host, model):
    page.goto(host(model, api_key="right").url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("right")
    page.get_by_role("button", name="Use key").click()
    expect(page.get_by_label("API key")).to_be_hidden()
    say(page, "q" * 600)
    expect(page.get_by_role("alert")).to_contain_text("512")
    expect(page.get_by_label("Message")).to_have_value("q" * 600)


def test_a_key_in_the_address_unlocks_the_page_and_leaves_the_address(page, host, model):
    hosted = host(model, api_key="abc123")
    page.goto(f"{hosted.url}/#key=abc123")
    expect(page.locator("#model")).to_have_text(model.name)
    assert "abc123" not in page.url


def test_markdown_is_shown_and_can_neither_run_nor_fetch(page, hosted, model, monkeypatch):
    hostile = "[a](javascript:alert(1)) ![b](http://127.0.0.1:9/b) <script>alert(1)</script>"
    text = f"# Title\n\n**bold** [site](https://example.test)\n\n```\nif a < b\n```\n\n{hostile}"
    speak(monkeypatch, model, f"<think>{MARKUP}</think>{text}")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(hosted.url)
    say(page, "Hi")
    expect(page.locator(".assistant")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator(".assistant h1")).to_have_text("Title")
    expect(page.locator(".assistant strong")).to_have_text("bold")
    assert page.locator("#log :is(img, script, b, a[href^=javascript])").count() == 0
    assert all(url.startswith(hosted.url) for url in fetched)

    expect(page.locator(".thought p")).to_be_hidden()
    page.get_by_text("Thought", exact=True).click()
    expect(page.locator(".thought p")).to_have_text(MARKUP, use_inner_text=True)
    for name, copied in (("Copy code", "if a < b\n"), ("Copy", text)):
        page.get_by_role("button", name=name, exact=True).click()
        assert page.evaluate("navigator.clipboard.readText()") == copied


def test_chats_and_their_system_prompts_are_kept_until_deleted(page, host, puppet):
    puppet.release.set()
    page.goto(host(puppet).url)
    page.get_by_text("Chats and settings").click()
    page.get_by_label("Thinking").select_option("Off")
    for name in ("one", "two"):
        page.get_by_role("button", name="New chat").click()
        page.get_by_label("System prompt").fill(f"Be {name}.")
        say(page, name)
        expect(page.get_by_label("Kept chats")).to_contain_text(name)
    assert puppet.calls[0]["thinking"] is False

    page.reload()
    expect(page.locator(".user")).to_have_text("two")
    page.get_by_text("Chats and settings").click()
    page.get_by_role("button", name="Delete chat").click()
    expect(page.get_by_label("Kept chats")).not_to_contain_text("two")
    page.get_by_label("Kept chats").select_option("one")
    say(page, "more")
    expect(page.locator(".speed").nth(1)).to_contain_text("tokens/s")
    assert [m["content"] for m in puppet.calls[2]["prompt"]] == ["Be one.", "one", "Hello", "more"]
