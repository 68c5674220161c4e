"""Flags, variables and the config file: which wins, and what a mistake in each is told."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern import InvalidOption
from saltern.contracts.option_kinds import Count, OneOf, Secret, Switch
from saltern.contracts.options import EngineOptions
from saltern.launch.cli.reading import read_command
from saltern.launch.options.commands import COMMANDS


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(line, *, toml=None, yaml=None, **variables):
    words = line.split()
    for name, text in (("c.toml", toml), ("c.yaml", yaml)):
        if text is not None:
            Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
            words += ["--config", name]
    found, warnings = read_command(words, {f"SALTERN_{k}": v for k, v in variables.items()})
    assert warnings == []
    return dict(found.values)


def refusal(line, **sources):
    with pytest.raises(InvalidOption) as raised:
        read(line, **sources)
    return str(raised.value)


def test_a_flag_beats_a_variable_which_beats_a_table_which_beats_the_top():
    text = 'port = 1\nthreads = 1\nfrontends = 1\nmodel = "a/b"\n[serve]\nport = 2\nthreads = 2\n'
    values = read("serve --port 4", toml=text + "frontends = 2", PORT="3", THREADS="3")

    assert values == {"port": 4, "threads": 3, "frontends": 2, "model": "a/b"}
    assert read("serve c/d", toml=text, MODEL="e/f")["model"] == "c/d"


def test_lists_are_replaced_and_a_repeated_flag_adds():
    sources = {"yaml": "engine: [a:1, b:2]"}

    assert read("route", **sources)["engine"] == ("a:1", "b:2")
    assert read("route", ENGINE="c:3 d:4,e:5", **sources)["engine"] == ("c:3", "d:4", "e:5")
    assert read("route --engine f:6 --engine=g:7", ENGINE="c:3")["engine"] == ("f:6", "g:7")
    assert read("serve --grpc-port off", toml="grpc_port = 1") == {"grpc_port": None}


def test_a_switch_can_be_turned_round_in_every_place():
    off = {"enable_prefix_caching": False}

    assert read("serve --enable-prefix-caching --no-enable-prefix-caching") == off
    assert read("serve", NO_ENABLE_PREFIX_CACHING="1") == off
    assert read("serve", yaml="no-enable-prefix-caching: true") == off
    assert read("serve", toml="no_allow_terminate = false") == {"allow_terminate": True}
    assert read("bench x", toml="no_enable_prefix_caching = true") == {"url": "x"}


def sample(option):
    match option.kind:
        case Count(least, _, step):
            return str(least + 2 * step)
        case OneOf(values):
            return values[-1]
        case Switch():
            return str(not option.default)
    return {
        "Addresses": "a:1",
        "Domains": "a.example",
        "Endpoint": "tcp://a:1",
        "Modules": "a=/b",
        "Origins": "*",
        "SomeOf": "n8",
        "Url": "http://a:1",
    }.get(type(option.kind).__name__, "1")


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_option_means_the_same_in_every_place(command):
    for option in command.options.values():
        if option.name == "config":
            continue
        others = "".join(f" --{name} x" for name in command.required if name != option.name)
        if (command.name, option.name) == ("chat", "api_key"):
            others = " --url http://a:1"
        line, text = command.name + others, sample(option)
        expected = read(f"{line} {option.flag}={text}")

        assert expected[option.name] not in (None, option.default) or text == "1"
        assert read(line, **{option.name.upper(): text}) == expected
        assert read(line, yaml=f'{option.flag[2:]}: "{text}"') == expected
        assert read(line, toml=f'{option.name} = "{text}"') == expected


def test_the_manuals_file_serves_every_command():
    page = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    text = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]

    assert read("serve", toml=text)["allowed_origins"] == ("https://app.example",)
    assert read("doctor", toml=text).keys() == {"model", "max_model_len"}
    assert read("batch in out", toml=text).keys() == {"model", "max_model_len", "input", "output"}
    assert read("chat", toml=text).keys() == {"url", "api_key", "temperature"}
    assert "--threads would do nothing" in refusal("chat --threads 1", toml=text)


def test_yaml_values_are_read_as_their_options_need():
    text = (
        "served-model-name: 1.10\nrevision: 0123e4\napi-key: &key 007\nadmin-key: *key\nhost: no\n"
        "quantization: none\nenable-prefix-caching: off\nthreads: ~\nport: 010\nchat:\n"
    )
    assert read("serve", yaml=text) == {
        "served_model_name": "1.10",
        "revision": "0123e4",
        "api_key": "007",
        "admin_key": "007",
        "host": "no",
        "quantization": "none",
        "enable_prefix_caching": False,
        "port": 10,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("form", "sign"), [("toml", " ="), ("yaml", ":")])
def test_encodings_and_line_ends_make_no_difference(form, sign, encoding):
    text = f'# café\r\nserved-model-name{sign} "é"\r\n\r\nport{sign} 1\r\n'

    assert read("serve", **{form: text.encode(encoding)}) == {"served_model_name": "é", "port": 1}
    assert read("serve", **{form: "".encode(encoding)}) == {}


def test_paths_start_at_the_files_folder(tmp_path):
    (tmp_path / "etc" / "local").mkdir(parents=True)
    text = "model: local\ntenants: t.toml\nchat-template: '{{ x }}'\nkv-disk: ~/kv\n"
    Path("etc/c.yml").write_text(text + "lora-modules: {a: my lora}")

    assert read("serve --ssl-certfile c.pem", CONFIG="etc/c.yml") == {
        "ssl_certfile": "c.pem",
        "model": "etc/local",
        "tenants": "etc/t.toml",
        "chat_template": "{{ x }}",
        "kv_disk": str(Path.home() / "kv"),
        "lora_modules": (("a", str(tmp_path / "etc" / "my lora")),),
    }


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 30}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("form", "text", "message"),
    [
        ("toml", "\nport = 70000", "c.toml, line 2: port must be a whole number .* got 70000"),
        ("toml", "[serve]\n\nprot = 1", "line 3: prot is not an option. Did you mean port?"),
        ("toml", "[server]\nport = 1", "line 1: server .* Did you mean serve?"),
        ("toml", "[port]\nx = 1", "line 1: port takes a value, not a table"),
        ("toml", "[serve]\nengine = 'a:1'", "line 2: engine .* `saltern route`"),
        ("toml", "[chat]\nadmin-key = 'hush'", "line 2: admin-key does not apply to chat"),
        ("yaml", "port: 1\napi-key:\xa0hush", r"line 2: .* invisible character U\+00A0"),
        ("toml", "serve = 1", "line 1: expected options"),
        ("toml", "port = 1\nport = 2", "line 2: .* twice"),
        ("toml", "block-size = 16\nblock_size = 32", "line 2: .* same option as line 1"),
        ("toml", "revision = 1.10", "must be text in quotes"),
        ("toml", "api_key = hush", "line 1: this is not valid TOML"),
        ("toml", "api_key = 'hush hush'", "line 1: api_key must"),
        ("toml", "api_key = ''", "api_key is empty"),
        ("toml", "config = 'x.toml'", "cannot name another"),
        ("toml", "cpu_tier = 'avx2'", "Set the variable SALTERN_CPU_TIER"),
        ("toml", "#" * 300_000, "over the limit"),
        ("toml", b"\nhost = 'caf\xe9'", "line 2: .* UTF-8"),
        ("yaml", "api-key:\nport: 1", "line 1: api-key is empty"),
        ("yaml", "api-key: [hush, hush2]", "one value, and has 2.*--tenants"),
        ("yaml", "port: 1\nport: 2", "line 2: this name is also on line 1"),
        ("yaml", "port: 1\napi-key: *hush", "line 2: this is not valid YAML"),
        ("yaml", "port: 1\napi-key: 'hush", "line 2: this is not valid YAML"),
        ("yaml", 'api-key: "\\hush"', "line 1: this is not valid YAML"),
        ("yaml", "api-key: !hush x", "tags are not read"),
        ("yaml", "model: !!python/object/apply:os.getcwd []", "tags are not read"),
        ("yaml", "port: 1\n  hf-token:hush", "line 1: port must be"),
        ("yaml", "served-model-name: a\n  api-key:hush", "line 1: .* run into its value"),
        ("yaml", "{api-key:hush}", "expected an option's name"),
        ("yaml", "api-key:hush", "expected options"),
        ("yaml", "serve:\n\tport: 1", "line 2: .* not tabs"),
        ("yaml", "port: 1\n---\nport: 2", "one document"),
        ("yaml", "404: x", "expected an option's name"),
        ("yaml", "speculative: off", "must be ngram or none"),
        ("yaml", "seed: 1", "line 1: seed is not supported.* under chat"),
        ("yaml", "a: &a [*a]", "counting each alias"),
        ("yaml", BOMB, "counting each alias"),
        ("yaml", "a:\n" + "- " * 600, "too deep"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_in_a_file_is_placed_and_shows_no_key(form, text, message):
    told = refusal("serve", **{form: text})

    assert re.search(message, told), told
    assert f"c.{form}" in told
    assert "hush" not in told


PIECES = [
    "api-key",
    "port",
    "serve",
    "lora-modules",
    "hush",
    "1",
    "\n",
    "  ",
    ": ",
    " = ",
    *"[]{}'\"&*!|-,\\",
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["toml", "yaml"]), st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_file_is_read_or_refused(tmp_path_factory, form, pieces):
    path = tmp_path_factory.getbasetemp() / f"any.{form}"
    path.write_text("".join(pieces))
    try:
        read_command(["serve", "--config", str(path)], {})
    except InvalidOption as error:
        assert f"{path}, line " in str(error)


def test_an_empty_variable_is_unset_unless_it_guards_the_server():
    assert read("serve", PORT="", MODEL="", toml="port = 1") == {"port": 1}
    assert read("serve --api-key a", API_KEY="") == {"api_key": "a"}
    secrets = [name for name, o in COMMANDS["serve"].options.items() if isinstance(o.kind, Secret)]
    for name in map(str.upper, (*secrets, "tenants", "ssl_certfile", "config")):
        assert f"SALTERN_{name} is empty" in refusal("serve", **{name: ""})


def test_kubernetes_service_links_and_other_commands_variables_pass_quietly():
    links = {
        "PORT": "tcp://10.0.0.1:8000",
        "GRPC_PORT": "tcp://10.0.0.2:50051",
        "TENANTS_PORT": "udp://10.0.0.3:1",
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP": "8000",
        "ROUTER_SERVICE_HOST": "10.0.0.4",
        "PORT_8000_TCP": "tcp://10.0.0.1:8000",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_8000_TCP_PROTO": "tcp",
    }

    assert read("serve", CACHE="x", CPU_TIER="scalar", ENGINE="a:1", **links) == {}


def test_an_unknown_variable_is_a_warning_unless_it_was_meant_as_a_key():
    _, warnings = read_command(["serve"], {"SALTERN_THREDS": "hush", "SALTERN_SESSION_LEN": "1"})

    assert [each.split()[-1] for each in warnings] == ["SALTERN_MAX_MODEL_LEN?", "SALTERN_THREADS?"]
    for name in ("APIKEY", "API_KEYS", "API_KEY_FILE", "api_key"):
        assert "Did you mean SALTERN_API_KEY?" in refusal("serve", **{name: "hush"})


def test_options_that_clash_are_traced_to_their_sources():
    Path("c.toml").write_text("\nkv-disk = 'kv'")
    variables = {"SALTERN_CONFIG": "c.toml", "SALTERN_ENABLE_PREFIX_CACHING": "no"}
    found, _ = read_command(["serve"], variables)

    with pytest.raises(InvalidOption, match=r"--kv-disk is from c\.toml, line 2"):
        found.pick(EngineOptions)
    assert "named by SALTERN_CONFIG" in refusal("serve", CONFIG="absent.toml")
    assert refusal("serve", THREADS="many").startswith("SALTERN_THREADS must be")
