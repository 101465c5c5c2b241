"""A steady stream of requests through a load balancer."""

import http.client
import threading
import time

from tests.support.wait import eventually


def get(port, path="/", host="127.0.0.1"):
    connection = http.client.HTTPConnection(host, port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Traffic:
    """Starts once the port answers. On leaving, it asserts that no request failed, unless `may_fail`."""

    def __init__(self, port, host="127.0.0.1", *, may_fail=False):
        self._may_fail = may_fail
        self.port, self.host, self.bodies, self.failures = port, host, [], []
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(2)]

    def __enter__(self):
        eventually(lambda: get(self.port, host=self.host)[0] == 200, "the load balancer to serve")
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, error, *_):
        if not error:
            self.comes_from(None)
        self._done.set()
        for thread in self._threads:
            thread.join()
        assert error or self._may_fail or not self.failures, self.failures[:5]

    def comes_from(self, bodies):
        """Waits until 30 further answers in a row are just these; with None, for any 30."""
        start = len(self.bodies)
        eventually(
            lambda: len(self.bodies) >= start + 30 and (bodies is None or set(self.bodies[-30:]) == set(bodies)),
            f"answers from {bodies}",
        )

    def _run(self):
        while not self._done.is_set():
            try:
                status, body = get(self.port, host=self.host)
                (self.bodies if status == 200 else self.failures).append(body)
            except (OSError, http.client.HTTPException) as error:
                self.failures.append(repr(error))
            time.sleep(0.01)
