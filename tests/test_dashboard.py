"""The dashboard opens in a real browser through a proxy like Jupyter's, and for no other login."""

import asyncio
import os
import subprocess

from tornado import httpclient, web, websocket

from tests.browser import chromium
from tests.needs import need, need_program
from tests.support import free_port, scheduler_process


async def browse(link, proxy_port):
    """Opens the link through the proxy, until the page has had its document and a live update."""
    answers, messages = {}, asyncio.Queue()

    class Socket(websocket.WebSocketHandler):
        def select_subprotocol(self, offered):
            self.offered = offered
            return offered[0]

        async def open(self, port, path):
            def relay(message):
                if message is not None and self.ws_connection:
                    messages.put_nowait(message)
                    self.write_message(message, binary=isinstance(message, bytes))

            request = httpclient.HTTPRequest(
                f"ws://127.0.0.1:{port}/{path}", headers={"Origin": self.request.headers["Origin"]}
            )
            self.upstream = await websocket.websocket_connect(
                request, on_message_callback=relay, subprotocols=self.offered
            )

        def on_message(self, message):
            self.upstream.write_message(message)

    class Page(web.RequestHandler):
        async def get(self, port, path):
            reply = await httpclient.AsyncHTTPClient().fetch(
                f"http://127.0.0.1:{port}/{path}", raise_error=False, request_timeout=90
            )
            answers[path] = reply.code
            self.set_header("Content-Type", reply.headers["Content-Type"])
            self.finish(reply.body)

    class Stray(web.RequestHandler):
        def get(self):
            answers[self.request.path] = 404

    routes = [(r"/proxy/(\d+)/(.*/ws)", Socket), (r"/proxy/(\d+)/(.*)", Page), (r"/(?!favicon).*", Stray)]
    server = web.Application(routes).listen(proxy_port, "127.0.0.1")
    with chromium("--remote-debugging-port=0", link):
        try:
            for kind in ("PULL-DOC-REPLY", "PATCH-DOC"):
                while kind not in str(await asyncio.wait_for(messages.get(), 120)):
                    pass
        finally:
            server.stop()
    return answers


def test_the_link_follows_the_setting_and_both_page_and_websocket_open(azure, task, monkeypatch):
    need_program("chromium")
    proxy_port = free_port()
    monkeypatch.setenv(
        "DASK_DISTRIBUTED__DASHBOARD__LINK", f"http://127.0.0.1:{proxy_port}/proxy/{{port}}/status"
    )
    started = task.json("scheduler-up", "--host", "127.0.0.2", "--dashboard-port", port := free_port())

    assert started["dashboard"] == f"http://127.0.0.1:{proxy_port}/proxy/{port}/status"
    assert f"-L {port}:127.0.0.1:{port} " in started["tunnel"]
    listening = {each.laddr for each in scheduler_process().net_connections() if each.status == "LISTEN"}
    assert listening == {("127.0.0.2", int(started["scheduler"].rpartition(":")[2])), ("127.0.0.1", port)}
    answers = asyncio.run(browse(started["dashboard"], proxy_port))
    assert set(answers.values()) == {200} and any("bokeh" in path for path in answers)


def test_it_opens_for_its_user_and_for_services_but_not_for_another_login(task):
    need(os.geteuid() == 0, "only root can act as another user")
    task("scheduler-up", "--dashboard-port", port := free_port())
    request = r"GET /info/main/logs.html HTTP/1.0\r\n\r\n"
    script = f"exec 3<> /dev/tcp/127.0.0.1/{port}; printf '{request}' >&3; cat <&3"

    def page(user):
        return subprocess.check_output(["bash", "-c", script], user=user, cwd="/", text=True, timeout=60)

    assert "200 OK" in page(0) and "200 OK" in page(33)
    for login in (1000, 65534):
        assert page(login).startswith("HTTP/1.1 403") and "another user's" in page(login)
