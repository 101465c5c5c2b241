"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import itertools
import json
import os
import subprocess
from pathlib import Path
from uuid import uuid4

from reconciler.sandbox import processes
from tests.support.wait import eventually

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
        assert "error" not in message, message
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
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=400, deviceScaleFactor=1, mobile=False)
        self.call("Page.navigate", url=url)
        eventually(lambda: self.texts("#findings h2"), "the page to be drawn", interval=0.01)

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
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
