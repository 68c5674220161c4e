"""The tenants file: as people save it, and each fault by its line."""

import hashlib
import os
import pickle

import pytest

from saltern.contracts.errors import InvalidOption
from saltern.contracts.limits import MAX_TENANTS
from saltern.contracts.tenancy import Tenant
from saltern.frontends.callers.keys import Caller, Keyring
from saltern.frontends.callers.tenants_file import MAX_FILE_BYTES, TenantsFile

HEX = hashlib.sha256(b"hush-b").hexdigest()
PLAIN = f"""# Café
[tenants.acme]
key = "hush-a"
max_requests = 8
max_cache_share = 0.5

[tenants."bé.example"]
key_sha256 = "{HEX}"
"""
ACME, OTHER = Tenant("acme", 8, 0.5), Tenant("bé.example")
# Five lines that would mislead a search for brackets, quotes or settings.
BEFORE = '''# [tenants.b] "it's
[tenants."[a"]  # key = ]
key = """
[tenants.b]#'{"""

'''


def load(tmp_path, content):
    path = tmp_path / "tenants.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return TenantsFile(path, api_key="hush-api", admin_key="hush-admin")


def many(count):
    return "".join(f'[tenants.t{number}]\nkey = "k{number}"\n' for number in range(count))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.replace(HEX, HEX.upper()),
        "[tenants]\nacme = { key = 'hush-a', max_requests = 8, max_cache_share = 0.5 }\n"
        "'bé.example'.key = 'hush-b'",
    ],
    ids=["no last line end", "BOM and CRLF", "CR", "UTF-16", "no BOM", "upper case", "inline"],
)
def test_files_as_people_save_them(tmp_path, content):
    keyring = Keyring(api_key=None, admin_key=None, tenants=load(tmp_path, content).table)
    assert keyring.identify([b"hush-a"]) == Caller(known=True, tenant=ACME)
    assert keyring.identify([b"hush-b"]) == Caller(known=True, tenant=OTHER)
    assert keyring.identify([HEX.encode(), b"", b"acme"]) == Caller()
    assert b"hush" not in pickle.dumps(keyring)


@pytest.mark.parametrize(
    ("rest", "line", "words"),
    [
        ('[tenants.b]\nkey = "hush"\nmax_request = 1', 8, "did you mean max_requests?"),
        ('[tenants.b]\nkey = "x"\nhush = [\n1]', 8, "unknown setting; a tenant has key,"),
        ('[tenants.b]\nkey = "x"\n\nmax_requests = "hush"', 9, "max_requests must be a whole"),
        ('[tenants.b]\nmax_requests = true\nkey = "x"', 7, "max_requests must be a whole"),
        ('[tenants.b]\nkey = "x"\nmax_cache_share = 50', 8, "from 0 to 1"),
        ('[tenants.b]\nkey = "x"\nmax_cache_share = nan', 8, "from 0 to 1"),
        ("[tenants.b]\nkey = 1234", 7, "key must be text"),
        ('[tenants.b]\nkey = ""', 7, "must not be empty"),
        ('[tenants.b]\nkey = "hush "', 7, "without spaces"),
        ('[tenants.b]\nkey_sha256 = "hush"', 7, "64 hexadecimal"),
        (f'[tenants.b]\nkey_sha256 = "{hashlib.sha256().hexdigest()}"', 7, "an empty key"),
        (f'[tenants.b]\nkey_sha256 = "{HEX}"\nkey = "hush"', 8, "not both"),
        ("[tenants.b]\nmax_requests = 1", 6, "needs key or key_sha256"),
        (f'[tenants]\nb.key = "hush-b"\nc = {{key_sha256 = "{HEX}"}}', 8, "same key, on line 7"),
        ('[tenants.b]\nkey = "hush-api"', 7, "also --api-key"),
        ('[tenants.b]\nkey = "hush-admin"', 7, "also --admin-key"),
        ('[tenants.""]\nkey = "x"', 6, "name of a tenant must have 1 to 64 characters"),
        (f'[tenants.{"hush" * 17}]\nkey = "x"', 6, "got 68"),
        ('[tenants.b.example]\nkey = "x"', 6, "quote a name that has a dot"),
        ('[tenant.b]\nkey = "hush"', 6, "[tenants.NAME]"),
        ('[[tenants.b]]\nkey = "hush"', 6, "[tenants.NAME]"),
        ('[tenants]\nhush = "b"', 7, "[tenants.NAME]"),
        ('[tenants.hush]\nkey = "x"\n[tenants.hush]\n', 8, "given twice"),
        ('[tenants.b]\nkey = "x"\nkey = "hush"', 8, "given twice"),
        ("[tenants.b]\nkey = hush\n", 7, "straight quotes"),
        ('[tenants.b]\nkey =\xa0"hush"', 7, "invisible character U+00A0"),
        ('[tenants.b]\nkey = "hush\n', 7, "not valid TOML"),
        ("[tenants.b]\nkey = 'hush\n\n[tenants.c]\n", 7, "not valid TOML"),
        pytest.param("a = " + "[" * 2000, 6, "too deep", id="deep"),
        pytest.param("a = " + "1" * 5000, 6, "too long", id="long"),
    ],
)
def test_a_fault_is_shown_by_its_line_and_not_its_text(tmp_path, rest, line, words):
    with pytest.raises(InvalidOption) as caught:
        load(tmp_path, (BEFORE + rest).replace("\n", "\r\n"))
    place, _, reason = str(caught.value).partition(": ")
    assert place == f"{tmp_path / 'tenants.toml'}, line {line}"
    assert words in reason
    assert "hush" not in reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: there are no tenants"),
        ("# none\n[tenants]\n", "line 2: there are no tenants"),
        ("\n\n# Café".encode("latin-1"), "line 3: .* save the file as UTF-8"),
    ],
)
def test_files_without_tenants(tmp_path, content, message):
    with pytest.raises(InvalidOption, match=message):
        load(tmp_path, content)


def test_limits(tmp_path):
    assert len(load(tmp_path, many(MAX_TENANTS)).table()) == MAX_TENANTS
    with pytest.raises(InvalidOption, match=r"line 8193: .* at most 4096 tenants, got 4097"):
        load(tmp_path, many(MAX_TENANTS + 1))
    with pytest.raises(InvalidOption, match=rf"\(4 MiB\), got {MAX_FILE_BYTES + 9}"):
        load(tmp_path, " " * (MAX_FILE_BYTES + 9))


def test_a_failed_reload_keeps_the_table_and_never_waits(tmp_path):
    file, path = load(tmp_path, PLAIN), tmp_path / "tenants.toml"
    path.unlink()
    with pytest.raises(InvalidOption, match=r"tenants\.toml: No such file"):
        file.reload()
    os.mkfifo(path)
    with pytest.raises(InvalidOption, match="not a regular file"):
        file.reload()
    assert list(file.table().values()) == [ACME, OTHER]
