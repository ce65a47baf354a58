import csv
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from inlier.cli import main

FILE = "-it's $HOME; `x`\t温度.csv"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class ReportPageObject:
    """Page object: queries and actions on a report that is open in the browser."""

    def __init__(self, page):
        self.page = page

    def get_visible_texts(self, selector):
        texts = self.page.locator(f"{selector} >> visible=true").all_text_contents()
        return [text.replace("\xa0", " ") for text in texts]

    def move_slider(self, *keys):
        for key in keys:
            self.page.locator("#slider").press(key)

    def select_tab(self, method):
        self.page.locator("nav").get_by_role("button", name=method, exact=True).click()

    def get_readouts(self):
        return dict(
            zip(self.get_visible_texts(".readouts dt"), self.get_visible_texts(".readouts dd"), strict=True)
        )

    def get_counts(self):
        return [int(text.replace(",", "")) for text in self.get_visible_texts(".counts td.r")]

    def get_card(self, title):
        return self.page.locator(f".table:visible:has(h2:text-is('{title}'))")

    def read_table(self, title):
        header, *rows = self.get_card(title).evaluate(
            "card => [...card.querySelector('table').rows]"
            ".map(row => [...row.cells].map(cell => cell.textContent.replace('\\xa0', ' ')))"
        )
        return [dict(zip(header, row, strict=True)) for row in rows]

    def download_csv(self, title):
        """Return the exported records. Unquoted cells are parsed as floats, and empty cells remain ""."""
        with self.page.expect_download() as download:
            self.get_card(title).get_by_role("button", name="Save as CSV").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))

    def copy_command(self, purpose):
        command = self.page.locator(".command:visible", has_text=purpose)
        command.get_by_role("button").click()
        command.get_by_role("button", name="Copied").wait_for()
        return self.page.evaluate("navigator.clipboard.readText()")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium was not found on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGS)


@pytest.fixture
def open_report(browser):
    """Return a function that opens a report. The test fails on any network request or console message."""
    page = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"])
    errors = []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or r.url.startswith("data:") or errors.append(r))

    def open_page(path):
        page.goto(path.absolute().as_uri())
        return ReportPageObject(page)

    yield open_page
    page.close()
    assert not errors


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfd):
    """Return a function that runs an argument list or a shell command line, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_cli(command, *extra_args):
        if isinstance(command, str):
            process = subprocess.run(
                ["bash", "-c", rf"printf '%s\0' {command}"], capture_output=True, check=True
            )
            program, *command = process.stdout.decode().split("\0")[:-1]
            assert program == "inlier"
        capfd.readouterr()
        status = main([*command, *extra_args])
        out, err = capfd.readouterr()
        assert status == 0, err
        return out

    return run_cli


@pytest.fixture
def create_report(run_cli, open_report):
    def create_report(command, table, options, *extra_args):
        table.to_csv(FILE, index=False)
        run_cli([command, f"./{FILE}", *options.split(), *extra_args, "--report", "page.html"])
        return open_report(Path("page.html"))

    return create_report
