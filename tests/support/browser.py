"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import itertools
import json
import os
import subprocess
from pathlib import Path
from uuid import uuid4

from reconciler.sandbox import processes
from tests.support.wait import eventually, retry_unless

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)

_TEXT_BOXES = """root => [...root.querySelectorAll("*")].filter(e => e.checkVisibility())
  .flatMap(e => [...e.childNodes]).filter(node => node.nodeType === Node.TEXT_NODE).map(node => {
    const range = new Range();
    range.selectNode(node);
    return range.getBoundingClientRect().toJSON();
  })"""
_LEAST_CONTRAST = """{
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => value / 255)
      .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = (element) => {
    if (element === document.body) canvas.globalAlpha = 1; else ground(element.parentElement);
    canvas.globalAlpha *= getComputedStyle(element).opacity;
    return paint(getComputedStyle(element).backgroundColor);
  };
  const hasText = (e) => e.checkVisibility() && [...e.childNodes].some(node => node.data?.trim());
  Math.min(...[...document.body.querySelectorAll("*")].filter(hasText).map(element => {
    const pair = [ground(element), paint(getComputedStyle(element).color)];
    return Math.max(...pair) / Math.min(...pair);
  }));
}"""


class Browser:
    """One tab. It lives in the sandbox's folder, and so ends with the sandbox at the latest."""

    def __init__(self, sandbox):
        self._folder = sandbox.folder / f"chromium-{uuid4().hex[:8]}"
        flags = [*FLAGS, f"--user-data-dir={self._folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=processes.clean_environment() | {processes.MARK: str(self._folder)},
        )
        self._numbers, self._unread, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            self.events.append(message)
        retry_unless("error" not in message, message)  # As when the page is being replaced.
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            if not (chunk := self._process.stdout.read1()):
                raise RuntimeError(f"Chromium ended with {self._process.wait()}")
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, *, scheme="light", width=1280):
        self.call("Page.navigate", url="about:blank")
        self.events.clear()
        self.use_scheme(scheme)
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=400, deviceScaleFactor=1, mobile=False)
        self.call("Page.navigate", url=url)
        eventually(lambda: self.texts("#removals h2"), "the page to be drawn", interval=0.01)

    def use_scheme(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        retry_unless("exceptionDetails" not in result, result)  # As when an element is not drawn yet.
        return result["result"].get("value")

    def texts(self, selector):
        """Of the visible elements."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.innerText)")

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def filter(self, text):
        self.evaluate("document.getElementById('filter').focus(); document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def press_enter(self):
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", windowsVirtualKeyCode=13, text="\r")

    def text_boxes(self, selector):
        """Where each visible piece of text inside this element is drawn."""
        return self.evaluate(f"({_TEXT_BOXES})(document.querySelector({json.dumps(selector)}))")

    def least_contrast(self):
        """WCAG's ratio for the least legible text, after opacity and translucent backgrounds."""
        return self.evaluate(_LEAST_CONTRAST)

    def screenshot(self, path):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        image = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip={**size, "scale": 1})
        Path(path).write_bytes(base64.b64decode(image["data"]))

    def _seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    @property
    def requests(self):
        return [params["request"]["url"] for params in self._seen("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """Exceptions, failed requests and breaches of the content security policy."""
        return self._seen("Runtime.exceptionThrown", "Log.entryAdded")

    def close(self):
        processes.cut_power(self._folder)
        self._process.communicate(timeout=60)
