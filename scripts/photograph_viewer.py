"""Take docs/images/viewer.png in Chromium: `uv run scripts/photograph_viewer.py`."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
QUIET = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
# The first kill is one that the run recovers from. The second leaves a refund in doubt.
KILLS = ("intent.after:2", "tool.returned:12")


def photograph(url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 760}, locale="en-GB", color_scheme="light")
        page.goto(url)
        page.get_by_role("button", name="It happened").wait_for()
        page.get_by_text("INV-11 was charged twice").last.wait_for()
        page.wait_for_timeout(1000)  # for the chart, and the scroll to the latest message
        page.screenshot(path=ROOT / "docs/images/viewer.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["WAYPOST_STORE"] = f"{folder}/store"
        for point in KILLS:
            night = [sys.executable, ROOT / "tests/viewer/night.py", "audit"]
            code = subprocess.run(night, env=os.environ | {"WAYPOST_FAULT": point}).returncode
            if code != -signal.SIGKILL:
                sys.exit(f"The run was not killed at {point}. Fit KILLS to tests/viewer/night.py.")
        ui = [sys.executable, "-m", "waypost", "ui", "audit"]
        with subprocess.Popen(ui, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as viewer:
            try:
                photograph(viewer.stdout.readline().strip())
            finally:
                viewer.terminate()


if __name__ == "__main__":
    main()
