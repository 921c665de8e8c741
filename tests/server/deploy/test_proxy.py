"""Sites that reach the server only through a real proxy, in namespaces with no direct route."""

import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from fedthorn.core.errors import InputError
from fedthorn.core.kits import certificates
from fedthorn.core.kits.address import Address
from fedthorn.core.transport.diagnosis import diagnose
from fedthorn.core.transport.proxy import Proxy
from tests.support.network import Network
from tests.support.parties import Federation
from tests.support.toys import eventually


@pytest.mark.system
def test_a_run_goes_through_tinyproxy(tmp_path, monkeypatch):
    if not shutil.which("tinyproxy"):
        pytest.skip("tinyproxy is not installed")
    monkeypatch.setenv("no_proxy", "*,10.77.0.0/16,10.77.0.1")
    with Network() as outside, Network("10.78.0") as inside:
        centre, gateway, site = outside.machine(), outside.machine(), inside.machine()
        proxy = f"{inside.connect(gateway, 'eth1')}:3128"
        settings = tmp_path / "tinyproxy.conf"
        settings.write_text("Port 3128\nTimeout 600\nConnectPort 9092\nBasicAuth ward pass-word\n")
        command = [*gateway.prefix, "tinyproxy", "-d", "-c", settings]
        process = inside.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        inside.callback(process.kill)
        eventually(lambda: ":3128" in gateway.run("ss", "-Hltn"))

        scenario = {
            "seed": 0,
            "rounds": 3,
            "data": {"partition": "iid"},
            "federation": {"clients": 1},
        }
        with Federation(tmp_path, scenario, f"{centre.ip}:9092") as federation:
            server, through = federation.server(on=centre), f"http://ward:pass-word@{proxy}"
            for options, status, cause in [
                ([], 1, "network is unreachable"),
                (["--proxy", proxy], 2, "answers 407"),
                (["--proxy", through, "--address", f"{centre.ip}:1"], 2, "have it allow CONNECT"),
            ]:
                refused = federation.client(0, "--wait", 0, *options, on=site)
                refused.ends_with(status)
                assert cause in refused.said and "pass-word" not in refused.said
            federation.client(0, "--proxy", through, on=site).ends_with(0)
            server.ends_with(0)
    assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]


def test_a_proxy_that_inspects_tls_is_named(tmp_path, monkeypatch):
    ours = certificates.create_authority("ours")
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_AUTHORITY", "Hospital firewall")
        forged = certificates.issue_certificate(certificates.create_authority("CA"), ["fl.test"])
    (file := tmp_path / "forged.pem").write_bytes(forged.certificate_pem + forged.key_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)

    class Inspects(StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            with suppress(OSError), context.wrap_socket(self.connection, server_side=True) as inner:
                inner.recv(1)

    with ThreadingTCPServer(("127.0.0.1", 0), Inspects) as server:
        threading.Thread(target=server.serve_forever).start()
        proxy = Proxy.parse(f"127.0.0.1:{server.server_address[1]}")
        found = diagnose(Address("fl.test", 9092), ours.certificate_pem, proxy)
        server.shutdown()
    assert f"the proxy {proxy} inspects TLS" in found.cause and "Hospital firewall" in found.cause
    assert found.needs_operator and "another federation" not in found.cause


def test_a_proxys_url_is_read_as_people_write_it():
    assert Proxy.parse("http://a:b%20c@Proxy.test:80/") == Proxy(Address("proxy.test", 80), "a:b c")
    for url in (
        "https://u:secret@proxy.test:80",
        "http://u:sec%40ret@proxy.test:80",
        "socks5://p:1",
    ):
        with pytest.raises(InputError, match="takes http://") as raised:
            Proxy.parse(url)
        assert "sec" not in str(raised.value)
