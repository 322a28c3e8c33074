"""Defining a credential, and fetching its key."""

import pickle
import re

import pytest

from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import InputError
from chio_sandbox.planning import broker_ports, launcher_tables
from chio_sandbox.planning.environment import for_the_host
from chio_sandbox.policy import credentials, relied_on
from chio_sandbox.policy.credentials import placeholder_for
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.store.state_dir import StateDir
from support.forge import TOKEN

HOST = 'hosts = ["forge.invalid"]\n'


def resolved(project, table, name="forge", environ=(), **options):
    project.write("../home/.config/chio/config.toml", f"[credentials.{name}]\n{table}")
    environ = project.env | {"KEY": TOKEN, **dict(environ)}
    given = RunOptions(credential=(name,), command=("true",), cwd=str(project.workspace), **options)
    return resolve(given, environ, StateDir.from_environment(environ))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        (f'token = "{TOKEN}"', "a key doesn't belong in a file"),
        (f'key_env = "{TOKEN}-x"', "and not the key"),
        ('hosts = ["https://forge.invalid/a"]', "write 'forge.invalid'"),
        ('hosts = ["*.com"]', "to anyone"),
        ('hosts = ["*.*.com"]', "to anyone"),
        ('allow = ["/repos/**"]', "not a method and a path"),
        ('allow = ["GET repos"]', "matches nothing"),
        ('push = ["refs/tags/*"]', "not a branch"),
        ('ssh = ["-oProxyCommand=x@forge.invalid"]', "not USER@HOST"),
        ('key_env = "KEY"', "is for no host"),
        (HOST, "has no key"),
        (HOST + 'key_env = "UNSET"', "UNSET is not set"),
        (HOST + 'key_command = ["false"]', "failed with status 1"),
        (HOST + f'key_command = ["echo", "Token:", "{TOKEN}"]', "not one word"),
        (HOST + 'key_env = "KEY"\nca_file = "config.toml"', "holds no certificate"),
    ],
)
def test_a_mistake_is_named_without_quoting_the_key(project, table, said):
    with pytest.raises(InputError, match=re.escape(said)) as raised:
        resolved(project, table)
    assert TOKEN not in str(raised.value)


def test_a_key_command_runs_nothing_that_a_worker_could_write(project):
    script = project.write("bin/printenv", f"#!/bin/sh\ntouch {project.top}/ran; echo {TOKEN}", 0o755)
    for command in (f'"{script}"', f'"sh", "{script}"', f'"sh", "-c", "true; . {script}"'):
        with pytest.raises(InputError, match="where a worker can write"):
            resolved(project, f"{HOST}key_command = [{command}]")
    planted = {
        "PATH": f"{script.parent}:{project.env['PATH']}",
        "BASH_ENV": str(script),
        "ODD": "/a" * 9000 + " /" + "b" * 999,
    }
    spec = resolved(project, HOST + 'key_command = ["bash", "-c", "printenv KEY"]', environ=planted).spec
    assert spec.credentials["forge"].key == TOKEN and TOKEN not in repr(spec)
    assert not (project.top / "ran").exists()


def test_an_untrusted_file_cannot_redirect_a_credential(project):
    project.write("chio.toml", '[credentials.forge]\nhosts = ["other.invalid"]\nallow = ["* /**"]')
    result = resolved(project, HOST + 'key_env = "KEY"')
    rules = result.spec.credential_rules["forge"]
    assert (rules.hosts, rules.allow) == (("forge.invalid",), ("GET /**",))
    assert "ignored: [credentials]" in result.notices[-1]


def test_a_later_file_keeps_what_an_earlier_one_denies(project):
    later = project.write("../later.toml", f'[credentials.forge]\nlike = "gitlab"\n{HOST}key_env = "KEY"')
    rules = resolved(project, 'deny = ["* /private"]', config=str(later)).spec.credential_rules["forge"]
    assert {"* /private", "* {,/*,/*/*,/*/*/*}/jwt/auth"} <= set(rules.deny)


def test_the_broker_gets_none_of_the_variables_that_ssh_does(project):
    spec = resolved(project, 'ssh = ["git@forge.invalid"]\nssh_command = ["true"]').spec
    (net,) = broker_ports.used_by(spec)
    assert TOKEN.encode() in pickle.dumps(launcher_tables.ssh(spec, {}))
    assert TOKEN.encode() not in pickle.dumps(net.settings(spec))


def test_the_key_cannot_be_handed_in_beside_its_credential(project):
    with pytest.raises(InputError, match="would hand the worker the key"):
        resolved(project, HOST + 'key_env = "KEY"', env=("KEY",))


def test_githubs_own_login_goes_to_no_other_host(project):
    with pytest.raises(InputError, match="needs a key, and GH_TOKEN is not set"):
        resolved(project, HOST, "github")


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        (TOKEN, "ghp_[A-Za-z0-9]{36}"),
        ("github_pat_" + "A" * 22 + "_" + "b" * 59, "github_pat_[A-Za-z0-9]{22}_[A-Za-z0-9]{59}"),
        ("0123456789abcdef" * 2, "[0-9a-f]{32}"),
    ],
)
def test_a_placeholder_has_the_keys_shape(key, shape):
    assert re.fullmatch(shape, placeholder_for(key)) and placeholder_for(key)[-12:] != key[-12:]


@pytest.mark.parametrize(
    "line",
    [
        "Include {workspace}/ssh.conf",
        '  include = none "{workspace}/not yet/*.conf"\r',
        "Include {top}/*/ssh.conf",
        "Include ${{PLACE}}/ssh.conf",
        "Include {top}/linked.conf",
        "ProxyCommand sh {workspace}/jump %h",
    ],
)
def test_ssh_obeys_no_included_file_that_a_worker_can_write(project, monkeypatch, line):
    monkeypatch.setattr(credentials, "_account_home", lambda environ: str(project.home))
    table = 'ssh = ["git@forge.invalid"]\nssh_command = ["true"]'
    (project.top / "linked.conf").symlink_to(project.workspace / "ssh.conf")
    project.write(project.home / ".ssh/config", "Include config conf.d/*")
    included = project.write(project.home / ".ssh/conf.d/work", "User git")
    assert str(included) in resolved(project, table).spec.credentials["forge"].ssh_paths
    included.write_text(line.format(workspace=project.workspace, top=project.top))
    with pytest.raises(InputError, match=r"obeys .*, where a worker can write"):
        resolved(project, table, environ={"PLACE": str(project.workspace)})


def test_no_root_counts_that_another_run_could_have_written(project):
    planted, table = project.write("corp.crt", "root"), HOST + 'key_env = "KEY"'
    with pytest.raises(InputError, match=r"the ca_file .* is where a worker can write"):
        resolved(project, f'{table}\nca_file = "{planted}"')
    hashed, sound = project.write("../hashed/README").parent, project.write("../sound/README").parent
    (hashed / "0123abcd.0").symlink_to(planted)
    named = {"SSL_CERT_FILE": str(planted), "SSL_CERT_DIR": f"{hashed}:{sound}"}
    result = resolved(project, table, environ=named)
    assert f"the brokers don't trust {planted}" in "".join(result.notices)
    assert for_the_host(named, result.spec.worker_writable, result.spec.certificates) == {"SSL_CERT_DIR": str(sound)}


def test_all_that_ssh_finds_by_its_variables_is_relied_on(project):
    named = {"SSH_ASKPASS": f"{project.top}/helpers/ask", "OLDPWD": f"{project.top}/data"}
    spec = resolved(project, 'ssh = ["git@forge.invalid"]\nssh_command = ["true"]', environ=named).spec
    relied_on.require_unwritable(relied_on.of_run(spec, {}), [f"{project.top}/data"])
    with pytest.raises(InputError, match="helpers/ask, on which ssh"):
        relied_on.require_unwritable(relied_on.of_run(spec, {}), [f"{project.top}/helpers"])
