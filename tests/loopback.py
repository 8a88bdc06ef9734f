"""A web server on this machine that misbehaves as it is told."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(files, behaviours=()):
    """Each request meets the next behaviour, and then all is well. Yields the address and each request's first byte.

    `files` are the bytes of every path, or a dictionary of them by path.
    """
    script, starts, closing = list(behaviours), [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = files[self.path] if isinstance(files, dict) else files
            behaviour = script.pop(0) if script else "well"
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            starts.append(start)
            if isinstance(behaviour, dict):
                self.send_response(429)
                self.send_header(*next(iter(behaviour.items())))
                return self.end_headers()
            if isinstance(behaviour, int):
                return self.send_error(behaviour)
            start = {"ignores ranges": 0, "wrong range": 7}.get(behaviour, start)
            rest = (body[::-1] if behaviour == "wrong bytes" else body)[start:]
            self.send_response(416 if not rest else 206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {f'{start}-{len(body) - 1}' if rest else '*'}/{len(body)}")
            self.send_header("Content-Length", str(10**16 if behaviour == "huge" else len(rest)))
            self.end_headers()
            self.wfile.write(rest[: len(rest) // 2] if behaviour in ("cuts off", "stalls") else rest)
            return closing.wait(30) if behaviour == "stalls" else None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", starts
        finally:
            closing.set()
            server.shutdown()
