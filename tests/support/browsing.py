"""Opens pages in the machine's own Chromium, with no network."""

import contextlib
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
# The columns of a canvas in which a line is drawn between two heights, as shares from its top.
_INKED = """(canvas, [top, bottom]) => {
  const {width, height} = canvas, first = Math.floor(top * height), rows = Math.ceil(bottom * height) - first;
  const pixels = canvas.getContext("2d").getImageData(0, first, width, rows).data, columns = new Set();
  for (let at = 0; at < pixels.length; at += 4)
    if (pixels[at + 3] > 150 && pixels[at + 2] - pixels[at] > 100) columns.add(((at / 4) % width) / width);
  return [...columns];
}"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)


class Tab:
    """``faults`` gathers errors, warnings, dialogs, and every request but that for the file itself."""

    def __init__(self, browser, path, **settings):
        self.page = browser.new_page(offline=True, **settings)
        self.faults = []
        self._address = Path(path).resolve().as_uri()
        self.page.on("request", self._on_request)
        self.page.on("console", self._on_console)
        self.page.on("pageerror", self.faults.append)
        self.page.on("dialog", self._on_dialog)
        self.page.goto(self._address)

    def _on_request(self, request):
        if request.url != self._address:
            self.faults.append(request.url)

    def _on_console(self, line):
        if "willReadFrequently" not in line.text:
            self.faults.append(line.text)

    def _on_dialog(self, dialog):
        self.faults.append(dialog.message)
        dialog.dismiss()

    def text(self, selector="body"):
        return " ".join(self.page.locator(selector).first.inner_text().split())

    def peak(self, lane):
        return self.text(f"{lane} [data-moment]")

    def inked(self, lane, top=0.0, bottom=1.0):
        """Where the lane's first line is drawn, as shares of its width."""
        self.settle()
        return self.page.locator(f"{lane} canvas").first.evaluate(_INKED, [top, bottom])

    def spikes(self, lane):
        return self.inked(lane, 0.0, 0.5)

    def period(self):
        """The start and end of the period in view, in seconds."""
        self.settle()
        clocks = (clock.split(":") for clock in self.text("#period").split(" to "))
        return [sum(float(part) * 60**power for power, part in enumerate(reversed(parts))) for parts in clocks]

    def settle(self):
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def overflows(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
