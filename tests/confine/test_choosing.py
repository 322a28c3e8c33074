"""Who chooses the back end, and where the choice shows."""

import pytest

from chio_sandbox import Computer
from support.project import HAS_NAMESPACES, ok

SECCOMP_FILE = '[run]\nbackend = "seccomp"\n'
UNSET = {"CHIO_BACKEND": ""}


def planned(project, *flags, **options):
    result = ok(project.run("--plan", *flags, "--", "true", **options))
    [line] = (line for line in result.stdout.splitlines() if line.startswith("back end"))
    return line.split()[2].rstrip(","), result.stderr


def test_the_option_beats_the_variable_and_that_beats_a_file(project):
    file = "--config", project.write("../chosen.toml", SECCOMP_FILE)

    assert planned(project, *file, env=UNSET)[0] == "seccomp"
    assert planned(project, *file, env={"CHIO_BACKEND": "namespaces"})[0] == "namespaces"
    assert planned(project, "--backend", "seccomp", env={"CHIO_BACKEND": "namespaces"})[0] == "seccomp"


def test_an_untrusted_file_cannot_choose(project):
    automatic, other = ("namespaces", "seccomp") if HAS_NAMESPACES else ("seccomp", "namespaces")
    project.write("chio.toml", f'[run]\nbackend = "{other}"\n')

    chosen, said = planned(project, env=UNSET)

    assert chosen == automatic
    assert "ignored: backend" in said


@pytest.mark.parametrize(
    ("flags", "env", "origin"),
    [(["--backend", "secomp"], {}, "--backend"), ([], {"CHIO_BACKEND": "secomp"}, "CHIO_BACKEND")],
)
def test_an_unknown_back_end_runs_nothing(project, flags, env, origin):
    result = project.run(*flags, "--", "true", env=env)

    assert result.returncode == 125
    assert result.stderr == f"chio-run: {origin}: unknown back end 'secomp'; did you mean seccomp?\n"


def test_a_sub_worker_has_the_back_end_that_the_api_chose(project, environment):
    script = "chio-run -q -- grep TracerPid /proc/self/status"

    result = Computer.open(project.workspace).run(
        script, shell=True, delegable=True, backend="seccomp", capture_output=True
    )

    assert result.receipts[0].wire["action"]["parameters"]["backend"] == "seccomp"
    assert int(result.stdout.split()[1]) != 0
