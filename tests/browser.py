"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import itertools
import json
import os
import select
import subprocess
from pathlib import Path

from daemon_support import until
from support import PATIENCE, tool

WIDTHS = (390, 1280)
_FAULTS = """(() => {
    const faults = [], lines = cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return new Set([...range.getClientRects()].map(box => box.top)).size;
    };
    const width = document.documentElement.clientWidth;
    if (document.documentElement.scrollWidth > width) faults.push("the page overflows");
    for (const text of document.querySelectorAll("svg text")) {
        const box = text.getBoundingClientRect();
        const {a, b} = text.getScreenCTM();
        if (box.width && Math.hypot(a, b) * parseFloat(getComputedStyle(text).fontSize) < 11)
            faults.push(`the label ${text.textContent} is too small`);
        if (box.width && (box.left < 0 || box.right > width))
            faults.push(`the label ${text.textContent} is cut off`);
    }
    for (const cell of document.querySelectorAll("td.figure"))
        if (lines(cell) > 1) faults.push(`the figure ${cell.textContent} is broken`);
    for (const link of document.querySelectorAll("a, form, button, iframe"))
        faults.push(`it offers ${link.outerHTML}`);
    return faults;
})()"""


class Browser:
    def __init__(self, folder):
        command = [tool("chromium", "chromium-browser", "google-chrome"), "--headless"]
        command += ["--no-sandbox", "--no-proxy-server", "--disable-background-networking"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command += [f"--user-data-dir={folder}", "--remote-debugging-pipe"]
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._ids, self._unread, self._session, self.requests = itertools.count(1), b"", {}, []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Network.enable")

    def close(self):
        self._session = {}
        self._call("Browser.close")
        self._process.communicate(timeout=PATIENCE)

    def open(self, page):
        """Also checks that it can be read at both widths, and asks for nothing from elsewhere."""
        url = page.as_uri() if isinstance(page, Path) else page
        self._call("Page.navigate", url="about:blank")
        until(lambda: self("location.href") == "about:blank")
        self.requests.clear()
        self._call("Page.navigate", url=url)
        until(lambda: self(f"location.href == {url!r} && document.readyState == 'complete'"))
        for width in WIDTHS:
            size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
            self._call("Emulation.setDeviceMetricsOverride", **size)
            assert (width, self(_FAULTS)) == (width, [])
            if folder := os.environ.get("SCREENSHOTS"):
                self._shoot(Path(folder), width)
        assert {own for own in self.requests if not own.startswith("data:")} == {url}, self.requests
        return self

    def __call__(self, expression):
        """The value of JavaScript's expression in the page."""
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    @property
    def text(self):
        return self("document.body.innerText")

    def _shoot(self, folder, width):
        height = min(self("document.documentElement.scrollHeight"), 2400)
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        shot = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        name = "-".join(filter(str.isalnum, self("document.title").replace(":", "").split()))
        count = len(list(folder.glob(f"{name}-*-{width}.png")))
        (folder / f"{name}-{count}-{width}.png").write_bytes(base64.b64decode(shot["data"]))

    def _call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._unread:
                assert select.select([self._process.stdout], [], [], PATIENCE)[0], "no answer"
                data = os.read(self._process.stdout.fileno(), 1 << 20)
                assert data, "the browser has gone"
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\0")
            answer = json.loads(line)
            if answer.get("method") == "Network.requestWillBeSent":
                self.requests.append(answer["params"]["request"]["url"])
            if answer.get("id") == message["id"]:
                return answer["result"]
