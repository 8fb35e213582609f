"""API keys and TLS on both hops."""

import io
import json
import ssl
from types import SimpleNamespace

import grpc
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from tandem.errors import StartupError
from tandem.security.keys import bearer, read_keys
from tandem.security.tls import channel_credentials, server_tls
from tandem.v1 import engine_pb2, generation_pb2
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem_client import AsyncClient, Client, TandemError
from tests.preprocess_service.helpers import SMOLVLM, fails
from tests.production import cluster
from tests.production.calls import Code, engine_request, engine_stub, stub
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem

METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (generation_pb2, engine_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
SAVED_AS = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "pasted": lambda text: ("# café\n\n  " + text.replace("\n", " \n\n\t")).encode("cp1252"),
}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """The files of an authority, a server and a client; those of a stranger are in `other`."""

    def issue():
        folder, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
        blobs = {"ca": authority.cert_pem}
        for name, hosts in (("server", ["127.0.0.1", "engine.test"]), ("client", ["client.test"])):
            leaf = authority.issue_cert(*hosts)
            blobs |= {name: leaf.cert_chain_pems[0], f"{name}_key": leaf.private_key_pem}
        for name, blob in blobs.items():
            blob.write_to_path(folder / name)
        return SimpleNamespace(**{name: folder / name for name in blobs})

    files = issue()
    files.other = issue()
    files.serving = {"tls_cert": files.server, "tls_key": files.server_key, "tls_client_ca": files.ca}
    files.calling = {"tls_ca": files.ca, "tls_cert": files.client, "tls_key": files.client_key}
    files.linking = {f"engine_{name}": value for name, value in files.calling.items()} | {"engine_api_key": "inner"}
    return files


@pytest.fixture(scope="module")
def locked(llama, pki):
    """Mutual TLS and keys on both hops."""
    with (
        cluster.engine(llama, api_key=["inner", "direct"], **pki.serving) as engine,
        cluster.front(llama, engine, api_key=["alice", "bob"], **pki.serving, **pki.linking) as front,
    ):
        front.engine = engine
        yield front


def secure_channel(address, pki):
    return grpc.secure_channel(str(address), channel_credentials(True, pki.ca, pki.client, pki.client_key, ""))


async def test_both_clients_get_through(locked, pki):
    assert Client(locked, api_key="alice", **pki.calling).generate("a", max_new_tokens=1).token_ids
    async with AsyncClient(locked, api_key="bob", **pki.calling) as client:
        assert (await client.generate("a", max_new_tokens=1)).token_ids


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer alic", "Bearer alice2", "Bearer ", "Basic alice"])
def test_every_method_but_health_needs_a_right_key(locked, pki, header):
    for service in (locked, locked.engine):
        with secure_channel(service, pki) as channel:
            for method in METHODS:
                with fails(Code.UNAUTHENTICATED, "API key"):
                    list(channel.unary_stream(method)(b"", metadata=[("authorization", header)] if header else None))
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert cluster.count(
            service, "tandem_requests" if service is locked else "tandem_engine_requests", "UNAUTHENTICATED"
        )


def test_a_wrong_or_missing_certificate_is_refused_by_either_side(locked, pki):
    stranger = {"tls_cert": pki.other.client, "tls_key": pki.other.client_key}
    for options in ({}, {"tls_ca": pki.ca}, pki.calling | stranger, pki.calling | {"tls_ca": pki.other.ca}):
        with pytest.raises(TandemError, match="UNAVAILABLE"):
            Client(locked, api_key="alice", **options).info()


@pytest.mark.parametrize("fault", ["none", "key", "authority", "certificate", "name"])
def test_a_preprocessor_needs_the_right_credentials_for_its_engine(locked, pki, new_front, fault):
    changes = {
        "none": {"engine_tls_name": "engine.test"},
        "key": {"engine_api_key": "alice"},
        "authority": {"engine_tls_ca": pki.other.ca},
        "certificate": {"engine_tls_cert": pki.other.client, "engine_tls_key": pki.other.client_key},
        "name": {"engine_tls_name": "another.test"},
    }
    front = new_front(locked.engine, **pki.linking | changes[fault])
    assert services.is_serving(front) == (fault == "none")
    assert ("is unavailable" in front.log()) == (fault != "none")


def test_keys_partition_the_prefix_cache(locked, pki):
    alice, bob = (Client(locked, api_key=key, **pki.calling) for key in ("alice", "bob"))
    ids = list(range(10, 50))

    def cached(client, prompt=ids, **options):
        return client.generate(prompt, max_new_tokens=1, **options).usage.cached_tokens

    assert [cached(alice), cached(alice), cached(alice, cache_salt=""), cached(alice, cache_salt="")] == [0, 32, 0, 32]
    stored = alice.preprocess(ids)
    assert stored == bob.preprocess(ids)
    assert [cached(bob, stored), cached(bob), cached(alice, stored)] == [0, 32, 32]
    with secure_channel(locked.engine, pki) as channel:
        generate = EngineServiceStub(channel).Generate
        found = [list(generate(engine_request(1, ids), metadata=bearer(key))) for key in ("inner", "direct", "direct")]
    assert [chunks[-1].usage.cached_tokens for chunks in found] == [0, 0, 32]


def test_keys_partition_the_media_cache(start):
    connection, picture = stub(start(cluster.front(SMOLVLM, api_key=["alice", "bob"]))), io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")

    def send(key, **source):
        prompt = {"text": "<image>", "media": [{"uuid": "mine", **source}]}
        prompt["mm_processor_kwargs"] = '{"do_image_splitting": false}'
        return connection.Preprocess(generation_pb2.PreprocessRequest(prompt=prompt), metadata=bearer(key))

    assert send("alice", data=picture.getvalue()) == send("alice")
    with fails(Code.NOT_FOUND):
        send("bob")


def test_serve_takes_keys_and_tls_and_leaves_no_way_round_them(llama, pki, tmp_path):
    (keys := tmp_path / "keys.txt").write_bytes(SAVED_AS["UTF-16"]("filed-key\n"))
    settings = {"eager": True, "threads": 1, "cache_tokens": 512, "metrics_port": 0, "api_key_file": keys}
    with services.serve(llama, env={"TANDEM_API_KEY": "one-key two-key"}, **settings, **pki.serving) as server:
        flags = ["--target", server, *services.as_flags(**pki.calling)]
        done = tandem("generate", "a", "--json", "--max-new-tokens", 1, *flags, "--api-key-file", keys)
        assert json.loads(done.stdout)["usage"]["generated_tokens"] == 1
        assert tandem("info", *flags, env={"TANDEM_API_KEY": "two-key"}).returncode == 0
        assert_one_line_failure(tandem("info", *flags), "UNAUTHENTICATED")
        # One page has the metrics of both processes.
        assert server.metrics()["tandem_engine_generated_tokens_total"] == 1

        (child,) = psutil.Process(server.process.pid).children()
        inner = server.log().partition("Connected to the engine at ")[2].split()[0]
        assert int(inner.partition(":")[2]) in [each.laddr.port for each in child.net_connections()]
        for key in (None, "one-key"):
            with fails(Code.UNAUTHENTICATED):
                list(engine_stub(inner).Generate(engine_request(), metadata=bearer(key)))
        assert "-key" not in server.log()


@pytest.mark.parametrize(
    ("host", "keys", "warning"),
    [("0.0.0.0", None, "no authentication"), ("0.0.0.0", ["k"], "no TLS"), ("localhost", None, None)],
)
def test_listening_beyond_loopback_unprotected_is_warned_of(new_front, host, keys, warning):
    log = new_front(host=host, api_key=keys, metrics_port=None).log()
    assert warning in log if warning else "WARNING" not in log


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_read_the_same_however_they_were_saved(pki, tmp_path, form):
    def saved(name, text):
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
        return tmp_path / name

    assert read_keys([], saved("keys", "first-1  # the web team\n\nc2Vjb25k==\n"), "--api-key") == [
        "first-1",
        "c2Vjb25k==",
    ]
    both = saved("both", pki.server_key.read_text() + pki.server.read_text())
    tls = server_tls(both, both, saved("ca", pki.ca.read_text()))
    assert tls == server_tls(pki.server, pki.server_key, pki.ca)
    assert tls.chain == pki.server.read_bytes()


@pytest.mark.parametrize("text", ["", "# none\n", 'ok\n"secret"\n', "ok\nKEY=secret\n", "ok\nsecret,b\n", "ok\nsécret"])
def test_a_bad_key_file_is_named_and_not_quoted(tmp_path, text):
    (file := tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError, match="line 2 of" if "ok" in text else "holds no key") as caught:
        read_keys([], file, "--api-key")
    assert "cret" not in str(caught.value).replace(str(file), "")


def test_bad_tls_files_are_named(pki, tmp_path):
    def saved(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    key = serialization.load_pem_private_key(pki.server_key.read_bytes(), None)
    secret, lines = serialization.BestAvailableEncryption(b"x"), pki.server.read_bytes().splitlines(keepends=True)
    cases = [
        ((pki.server, None, None), "need each other"),
        ((None, None, pki.ca), "--tls-client-ca needs"),
        ((tmp_path / "absent", pki.server_key, None), "--tls-cert: cannot read"),
        ((pki.server_key, pki.server, None), "no whole CERTIFICATE"),
        ((saved("der", ssl.PEM_cert_to_DER_cert(pki.server.read_text())), pki.server_key, None), "DER"),
        ((saved("cut", b"".join(lines[:2] + lines[3:])), pki.server_key, None), "damaged"),
        ((pki.server, pki.other.server_key, None), "not the key of"),
    ]
    for form in (serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.TraditionalOpenSSL):
        locked_key = saved(str(form), key.private_bytes(serialization.Encoding.PEM, form, secret))
        cases.append(((pki.server, locked_key, None), "passphrase"))
    for files, words in cases:
        with pytest.raises(StartupError, match=words):
            server_tls(*files)


def test_the_client_refuses_options_that_it_cannot_honour(pki):
    with pytest.raises(ValueError, match="api_key is not one API key"):
        Client(api_key="a\r\nx: y")
    with pytest.raises(ValueError, match="credentials"):
        Client(tls=True, credentials=grpc.ssl_channel_credentials())
    with pytest.raises(TypeError, match="apikey"):
        Client(apikey="a")
