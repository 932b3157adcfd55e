"""Headless Chromium, driven over its DevTools pipe. It can reach 127.0.0.1 and nothing else."""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess

from tests.support.waiting import need, wait_for

_FLAGS = (
    "--headless",
    "--no-sandbox",  # the sandbox refuses to run as root
    "--no-first-run",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)
_SELECT = """(selector, text) => {
  const nodes = document.createTreeWalker(document.querySelector(selector), NodeFilter.SHOW_TEXT);
  while (nodes.nextNode() && !nodes.currentNode.data.includes(text));
  const start = nodes.currentNode.data.indexOf(text);
  getSelection().setBaseAndExtent(nodes.currentNode, start, nodes.currentNode, start + text.length);
}"""
_BROKEN_WORDS = r"""(() => {
  const nodes = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const [broken, range] = [[], new Range()];
  while (nodes.nextNode()) {
    for (const word of nodes.currentNode.data.matchAll(/(?<!\S)[\w:]{2,22}(?=[.,;]?(?!\S))/g)) {
      range.setStart(nodes.currentNode, word.index);
      range.setEnd(nodes.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
})()"""


class Browser:
    def __init__(self, folder):
        program = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
        need(program, "needs Chrome or Chromium: run .ci/install-packages")
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(90)
        with theirs:
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", program, *_FLAGS, f"--user-data-dir={folder}"],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._unread, self._calls, self._session, self._events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", targetId=target["targetId"], flatten=True)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait(30)
        self._pipe.close()

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._pipe.recv(1 << 20)
            assert more, "the browser has exited"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, *, scheme="light", width=1200):
        self.set_hidden(False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.resize(width)
        for address in ("about:blank", url):
            self._events.clear()
            self.call("Page.navigate", url=address)
            wait_for(lambda: self.call("Page.getFrameTree") and self._seen("Page.loadEventFired"), f"{address} to load")

    def resize(self, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)

    def set_hidden(self, is_hidden):
        """As when its window is minimized."""
        window = self.call("Browser.getWindowForTarget")["windowId"]
        self.call("Emulation.setFocusEmulationEnabled", enabled=not is_hidden)
        state = "minimized" if is_hidden else "normal"
        self.call("Browser.setWindowBounds", windowId=window, bounds={"windowState": state})
        wait_for(lambda: self.evaluate("document.hidden") == is_hidden, f"the window to be {state}")

    def refresh(self):
        """What the page's timer does, without the wait. It returns the title."""
        return self.evaluate("refresh().then(() => document.title)")

    def has_reloaded(self):
        return self.call("Page.getFrameTree") and len(self._seen("Page.loadEventFired")) > 1

    def select(self, selector, text):
        self.evaluate(f"({_SELECT})({json.dumps(selector)}, {json.dumps(text)})")
        assert self.selection() == text

    def selection(self):
        return self.evaluate("getSelection().toString()")

    def broken_words(self):
        """Those of ordinary length that a line's end cuts in two."""
        return self.evaluate(_BROKEN_WORDS)

    def links(self, selector="a"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.href)")

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """What a reader sees in each match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].filter(each => each.checkVisibility())"
        return [" ".join(text.split()) for text in self.evaluate(f"{found}.map(each => each.innerText)")]

    def requests(self):
        urls = (each["request"]["url"] for each in self._seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith("data:")]

    def complaints(self):
        return [*self._seen("Log.entryAdded"), *self._seen("Runtime.exceptionThrown")]

    def screenshot(self, path, height=None):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        clip = {**size, "height": height or size["height"], "scale": 1}
        path.write_bytes(
            base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])
        )

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]
