"""Headless Chromium, through ChromeDriver. The report's tests and its screenshots share it."""

import base64
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Browser:
    def __init__(self, port: int) -> None:
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        wanted = {
            "goog:chromeOptions": {"binary": shutil.which("chromium"), "args": _FLAGS + ["--no-sandbox"] * as_root},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._port, self._session = port, "/session"
        self._session += "/" + self._call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def open(self, page: Path, width: int = 1200, scale: float = 1, dark: bool = False, fragment: str = "") -> None:
        self._devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=scale, mobile=False
        )
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self._devtools("Emulation.setEmulatedMedia", features=[scheme])
        self._call("/url", url="about:blank")  # or a new fragment alone would not load the page again
        self._call("/url", url=page.resolve().as_uri() + fragment)

    def leave_and_return(self) -> None:
        self._call("/url", url="about:blank")
        self._call("/back")

    def point_at(self, selector: str) -> None:
        """Move the mouse to the middle of an element."""
        node = f"document.querySelector({json.dumps(selector)})"
        box = self.evaluate(f"{node}.scrollIntoView({{block: 'center'}}), {node}.getBoundingClientRect()")
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._devtools("Input.dispatchMouseEvent", type="mouseMoved", **middle)

    def evaluate(self, expression: str) -> Any:
        return self._call("/execute/sync", script=f"return {expression}", args=[])

    def click(self, selector: str) -> None:
        """From the middle of the window, since the driver would scroll it under the navigation."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})")
        self._call(f"/element/{self._find(selector)}/click")

    def type(self, selector: str, text: str) -> None:
        self._call(f"/element/{self._find(selector)}/value", text=text)

    def console(self) -> list[str]:
        """What the page has logged since the last call: its errors, and whatever its policy has blocked."""
        return [entry["message"] for entry in self._call("/se/log", type="browser")]

    def screenshot(self, first: str, last: str, padding: int = 16) -> bytes:
        """A PNG of the page's whole width, from the top of one element to the bottom of another."""
        top, bottom = (
            self.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().{edge} + scrollY")
            for selector, edge in ((first, "top"), (last, "bottom"))
        )
        top = max(0, top - padding)
        clip = {"x": 0, "y": top, "width": self.evaluate("innerWidth"), "height": bottom + padding - top, "scale": 1}
        return base64.b64decode(self._devtools("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])

    def close(self) -> None:
        self._call("", "DELETE")

    def _find(self, selector: str) -> str:
        (element,) = self._call("/element", using="css selector", value=selector).values()
        return element

    def _devtools(self, command: str, **parameters: Any) -> Any:
        return self._call("/goog/cdp/execute", cmd=command, params=parameters)

    def _call(self, path: str, method: str = "POST", **body: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=180)) as connection:
            connection.request(method, self._session + path, json.dumps(body))
            response = connection.getresponse()
            value = json.load(response)["value"]
        if response.status != 200:
            raise RuntimeError(value["message"])
        return value


@contextmanager
def chromium() -> Iterator[Browser]:
    with subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            with closing(Browser(int(next(filter(None, ports))[1]))) as browser:
                yield browser
        finally:
            driver.terminate()
