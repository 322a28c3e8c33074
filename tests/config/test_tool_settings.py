"""[tools.NAME] tables, and the refusal to run on the host what a worker can write."""

import json
import pickle
import shutil
import tomllib

import pytest

from chio_sandbox.brokers.http.redaction import Redactor
from chio_sandbox.brokers.tools import servers
from chio_sandbox.brokers.tools.credentials import secrets_of
from chio_sandbox.config import config_file
from chio_sandbox.config.tool_settings import read_server
from chio_sandbox.errors import InputError


def read(source, base="/base", name="tracker"):
    return read_server(name, tomllib.loads(source), "file: tools.tracker", str(base))


def test_paths_are_relative_to_the_settings_file(tmp_path):
    for name in ("server.py", "run"):
        (tmp_path / name).touch()

    server = read('command = ["bin/uv", "run", "server.py", "./data", "@scope/chart.js"]\ntimeout = "2m"', tmp_path)

    assert server.command == (
        f"{tmp_path}/bin/uv",
        "run",
        f"{tmp_path}/server.py",
        f"{tmp_path}/data",
        "@scope/chart.js",
    )
    assert (server.cwd, server.timeout) == ("/", 120)
    assert pickle.loads(pickle.dumps(server)) == server


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ("", "give either command"),
        ('command = ["a"]\nurl = "http://a"', "give either command"),
        ('comand = ["a"]', "did you mean command"),
        ('command = "a b"', "square brackets"),
        ("command = []", "name the program"),
        ('command = ["a"]\nenv = ["sk-hunter2"]', "NAME=VALUE"),
        ('command = ["a"]\ntoken_env = "T"', "list its variables in env"),
        ('command = ["a"]\ntiers = { look = "readonly" }', "did you mean read_only"),
        ('command = ["a"]\ntimeout = 5', "has no unit"),
        ('url = "a.example/mcp"', "not an HTTP URL"),
        ('url = "https://a.example:port/mcp"', "not an HTTP URL"),
        ('url = "https://me:hunter2@a.example"', "use token_env"),
        ('url = "https://a.example"\ntoken_env = "sk-hunter2"', "name the variable"),
        ('url = "https://a.example"\nenv = ["T"]', "token_env"),
    ],
)
def test_a_mistake_gets_its_place_and_its_cure(source, cure):
    with pytest.raises(InputError, match=f"^file: tools.tracker.*{cure}") as refused:
        read(source)
    assert "hunter2" not in str(refused.value)


def test_a_name_must_fit_in_a_path_and_a_variable():
    with pytest.raises(InputError, match="letters, digits"):
        config_file.parse(b'[tools."a.b"]\ncommand = ["a"]', "file", "/home")
    told = servers.variables({"my-db": read('command = ["a"]', name="my-db")}, "http://127.0.0.1:1")

    assert told["CHIO_TOOL_MY_DB_URL"] == "http://127.0.0.1:1/my-db"
    assert json.loads(told["CHIO_MCP_CONFIG"])["mcpServers"] == {
        "my-db": {"type": "http", "url": "http://127.0.0.1:1/my-db"}
    }


@pytest.fixture
def locate(tmp_path):
    """Workers can write in `work`, whose `bin` comes first on PATH."""
    scripts = {"work/bin/tool": "", "safe/bin/tool": "", "work/bin/only-here": "", "work/server.py": ""}
    scripts |= {"safe/bin/wrapped": f"#!{tmp_path}/work/bin/tool\n", "venv/bin/python": "", "venv/pyvenv.cfg": ""}
    scripts |= {"venv/lib/python3/site-packages/project.pth": f"{tmp_path}/work/src\n"}
    scripts |= {"safe/bin/node": "", "safe/bin/uv": ""}
    for name, content in scripts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "work/way").symlink_to("../safe/bin")
    (tmp_path / "safe/bin/linked").symlink_to("../../work/way/tool")
    shutil.copytree(tmp_path / "venv", tmp_path / "hooked", symlinks=True, ignore=shutil.ignore_patterns("*.pth"))
    (record := tmp_path / "hooked/lib/python3.11/site-packages/a-1.dist-info").mkdir(parents=True)
    (record / "direct_url.json").write_text(f'{{"url": "file://{tmp_path}/work", "dir_info": {{"editable": true}}}}')
    environ = {"PATH": f"{tmp_path}/work/bin:.:{tmp_path}/safe/bin", "EMPTY": ""}
    return lambda source: servers.located(
        read(source, tmp_path), environ, lambda path: f"{path}/".startswith(f"{tmp_path}/work/")
    )


def test_a_program_is_found_past_the_directories_that_a_worker_can_write(locate, tmp_path):
    server = locate('command = ["tool", "--repository", "./work"]')
    locate('command = ["uv", "run", "server", "--repository", "./work"]')

    assert (server.command[0], server.path) == (f"{tmp_path}/safe/bin/tool", f"{tmp_path}/safe/bin")


@pytest.mark.parametrize(
    "source",
    [
        'command = ["only-here"]',
        'command = ["work/bin/tool"]',
        'command = ["tool", "work/server.py"]',
        'command = ["tool", "./work/not-yet.py"]',
        'command = ["node", "--no-warnings", "./work"]',
        'command = ["uv", "--quiet", "run", "--directory", "./work", "server"]',
        'command = ["wrapped"]',
        'command = ["tool", "work/server.py"]\ncwd = "."',
        'command = ["node", "--title", "name", "./work"]',
        'command = ["hooked/bin/python", "-m", "server"]',
        'command = ["linked"]',
        'command = ["venv/bin/python", "-m", "server"]',
        'command = ["tool"]\ncwd = "work"',
        'command = ["tool"]\ncwd = "safe"\nenv = ["PYTHONPATH=../work"]',
    ],
)
def test_nothing_that_a_worker_can_write_is_run(locate, source):
    with pytest.raises(InputError, match="where a worker can write; install it outside"):
        locate(source)


@pytest.mark.parametrize(
    ("source", "cure"),
    [
        ('command = ["absent"]', "install it"),
        ('command = ["tool"]\ncwd = "absent"', "not a directory"),
        ('command = ["tool"]\nenv = ["UNSET"]', "export it"),
        ('url = "https://a.example"\ntoken_env = "EMPTY"', "the token alone"),
    ],
)
def test_what_is_missing_is_said_before_the_run(locate, source, cure):
    with pytest.raises(InputError, match=cure):
        locate(source)


def test_what_counts_as_a_credential():
    server = read('command = ["a"]\nenv = ["DSN", "PIN_KEY", "LANG", "SHORT", "SITE=example.com", "API_KEY=written"]')
    variables = {"DSN": "pg://me:pass%20word@db/x", "PIN_KEY": "12 4", "LANG": "en_US.UTF-8", "SHORT": "on"}
    redact = Redactor(secrets_of(server, variables)).text

    assert redact("pg://me:pass%20word@db/x,pass word,12 4,12%204,12+4,written") == ",".join(["[redacted]"] * 6)
    assert redact("en_US.UTF-8 on example.com") == "en_US.UTF-8 on example.com"
