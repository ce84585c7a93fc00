"""Keys, certificates and addresses are read by one rule, and no mistake leaves the server open."""

import json
import os
from importlib import metadata

import pytest
import typer
from serving import assert_fails, run

from headstart.cli.app import create_app
from headstart.errors import SettingsError
from headstart.server.config import HttpConfig
from headstart.server.protocols.torchserve.keys import KeyFile
from headstart.settings import Settings
from headstart.variables import check_security_variables


@pytest.fixture(params=["flag", "variable", "file"])
def keys_from(request, tmp_path, monkeypatch):
    def read(text):
        if request.param == "variable":
            monkeypatch.setenv("HEADSTART_API_KEY", text)
        (tmp_path / "keys").write_text(f"# ours\n{text}\n")
        flags = {"flag": {"api_key": [text]}, "file": {"api_key_file": tmp_path / "keys"}}
        return HttpConfig.from_flags(flags.get(request.param, {})).api_key

    return read


@pytest.mark.parametrize("key", ["sk-a_1", "-x9", "_x9", "+/aA==", "/a+b=", "p@ss!w0rd#", "a\n"])
def test_a_key_is_read_alike_from_every_source(keys_from, key):
    assert keys_from(key) == [key.strip()]


@pytest.mark.parametrize(
    "key",
    [
        *("this is a secret", "Bearer secret", "secret # old", "secret,", "secret\u2013a"),
        *("-----", "====", "-", ";secret", "//secret", "-- secret", "!secret"),
        *('"secret"', "'secret'", "${SECRET}", "$(SECRET)", "<secret>", "%SECRET%"),
        *("secrets:", "HEADSTART_API_KEY=secret"),
    ],
)
def test_a_malformed_key_is_refused_without_being_repeated(keys_from, key):
    with pytest.raises(SettingsError, match=r"^(Key \d of|Line 2 of)") as caught:
        keys_from(key)
    assert "secret" not in str(caught.value).rpartition("keys")[2].lower()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_of_keys_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "keys").write_text("# José's\nsecret\n", encoding)
    assert HttpConfig.from_flags({"api_key_file": path}).api_key == ["secret"]
    path.write_text("sécret\n", encoding)
    with pytest.raises(SettingsError, match="outside ASCII"):
        HttpConfig.from_flags({"api_key_file": path})


@pytest.mark.parametrize(
    ("content", "message"), [("# nothing", "holds no key"), ("a\r\none,two", "Line 2 .* a comma")]
)
def test_a_bad_file_of_keys(tmp_path, content, message):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(SettingsError, match=message):
        HttpConfig.from_flags({"api_key_file": tmp_path / "keys"})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HEADSTART_API_KEY", " ", "is set, but empty"),
        ("HEADSTART_API_KEY_FILE", "", "is set, but empty"),
        ("HEADSTART_TLS_CERT", "", "is set, but empty"),
        ("HEADSTART_TLS_KEY", "", "is set, but empty"),
        ("HEADSTART_ALLOWED_HOST", "", "is set, but empty"),
        ("HEADSTART_API_KEYS", "k", r"nearest is HEADSTART_API_KEY\."),
        ("HEADSTAR_API_KEY", "k", r"nearest is HEADSTART_API_KEY\."),
        ("headstart_api_key", "k", r"nearest is HEADSTART_API_KEY\."),
        ("HEADSTART_SSL_CERTFILE", "c", "nearest is HEADSTART_TLS_CERT"),
        ("HEADSTART_AUTH_TOKEN", "k", "is not a setting"),
        ("HEADSTART_ALLOWED_HOST", "a.example:8080", "without a scheme or port"),
        ("HEADSTART_ALLOWED_HOST", "a.example b.example", "Write it as llm.example.com"),
        ("HEADSTART_ALLOWED_ORIGIN", "app.example/", "Write it as https://example.com"),
        ("HEADSTART_ALLOWED_ORIGIN", "https://app*.example", "Write it as https://example.com"),
        ("HEADSTART_MAX_BODY", "much", "is 'much'"),
        ("HEADSTART_ALLOW_ANONYMOUS", "maybe", "is 'maybe'"),
    ],
)
def test_a_bad_variable_is_refused_by_name(name, value, message, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=f"^{name} .*{message}"):
        HttpConfig.from_flags({})


def test_no_setting_and_nothing_that_kubernetes_adds_is_taken_for_a_misspelling(
    monkeypatch, caplog
):
    flags = {each.name for each in typer.main.get_command(create_app()).commands["serve"].params}
    assert flags >= HttpConfig.model_fields.keys()
    links = "SERVICE_HOST", "TLS_SERVICE_HOST", "TLS_SERVICE_PORT_HTTP", "AUTH_PORT_80_TCP"
    for name in (*Settings.model_fields, *HttpConfig.model_fields, *links):
        with monkeypatch.context() as patch:
            is_strict = name.startswith(("api_key", "tls", "allowed_host"))
            patch.setenv(f"HEADSTART_{name.upper()}", __file__ if is_strict else "")
            check_security_variables()
            Settings.resolve()
    assert not caplog.text


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
@pytest.mark.parametrize(
    "variable", ["HEADSTART_API_KEY", "HEADSTART_ALLOW_ANONYMOUS", "SAGEMAKER_BIND_TO_PORT"]
)
def test_the_network_is_served_only_with_a_key_or_on_request(address, variable, monkeypatch):
    HttpConfig.from_flags({}).check_address("::1")
    with pytest.raises(SettingsError, match=r"no key.*--allow-anonymous"):
        HttpConfig.from_flags({}).check_address(address)
    monkeypatch.setenv(variable, "1")
    HttpConfig.from_flags({}).check_address(address)


def test_an_open_server_is_refused_before_a_port_opens_or_the_model_loads():
    assert_fails(run("serve", "absent", "--port=0", "--host=0.0.0.0"), "--allow-anonymous")
    variables = os.environ | {"HEADSTART_API_KEY": "this is a passphrase"}
    assert_fails(run("serve", "absent", "--port=0", env=variables), "has a space")


def test_another_servers_key_file_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "key_file.json").write_text("TorchServe's")
    with pytest.raises(SettingsError, match="another server's keys"):
        KeyFile(60)
    assert path.read_text() == "TorchServe's"

    (tmp_path / ".key_file.lock").touch()  # as after kill -9
    first = KeyFile(60)
    with pytest.raises(SettingsError, match="A running server"):
        KeyFile(60)
    assert first.accepts("API", "Bearer " + json.loads(path.read_text())["API"]["key"])
    first.remove()
    assert not list(tmp_path.iterdir())


def test_the_version_and_the_help():
    assert run("--version").stdout.decode() == f"headstart {metadata.version('headstart')}\n"
    text = run("serve", "-h", env=os.environ | {"COLUMNS": "80"}).stdout.decode()
    flags = [
        each.opts + each.secondary_opts
        for each in typer.main.get_command(create_app()).commands["serve"].params[1:]
    ]
    assert {flag for spellings in flags for flag in spellings} <= set(
        text.replace(",", " ").split()
    )
    assert max(map(len, text.splitlines())) <= 80
    assert text.index("--port") < text.index("--api-key") < text.index("--keep-last")
