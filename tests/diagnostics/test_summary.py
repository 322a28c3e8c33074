import os

import pytest

from support.cures import printed_flags
from support.project import ok

ODD = os.fsdecode(b"a \x1b[2J\n'\xff\xe2\x80\xae")
ODD_SHOWN = r"a \x1b[2J\n'\xff\u202e"


@pytest.fixture
def furnished(project):
    for path in (
        "src/a.py",
        "src/.envrc",
        "docs/a.md",
        "x*y/file",
        f"{ODD}/file",
        ".env",
        "../data/table",
        f"../{ODD}/file",
    ):
        project.write(path, "content")
    (project.top / "alias").symlink_to("data")
    return project


READ_ONLY = ["--allow", "/workspace:read"]
SOURCE_ONLY = ["--allow", "/workspace/src:read"]
OUTSIDE = "outside the grant"


@pytest.mark.parametrize(
    ("script", "flags", "settings", "reason"),
    [
        ("echo x > src/a.py", READ_ONLY, "", OUTSIDE),
        ("mkdir -p new/deep; rm src/a.py", READ_ONLY, "", OUTSIDE),
        ("cat docs/a.md src/a.py", SOURCE_ONLY, "", OUTSIDE),
        ("cat 'x*y/file'", SOURCE_ONLY, "", OUTSIDE),
        ('cat "$ODD/file" "../$ODD/file"', SOURCE_ONLY, "", OUTSIDE),
        ("cat docs/a.md src/a.py", [], '[grant.resources]\n"/workspace/src" = ["read"]', OUTSIDE),
        ("cat /data/table", ["--resource", "/data=../data"], "", OUTSIDE),
        ("cat /data/table", [], '[resources]\n"/data" = "../data"', OUTSIDE),
        ("cat ../alias/table", [], "", OUTSIDE),
        ("echo x > ../data/new", ["-r", "../data"], "", OUTSIDE),
        ("echo x > ../data/new", ["-r", "../data/table"], "", OUTSIDE),
        ("cat .env", [], "", "secrets guard: it looks like a credential"),
        ("cat .env", SOURCE_ONLY, "", OUTSIDE),
        ("echo x > .envrc", READ_ONLY, "", OUTSIDE),
        ("echo x > src/.envrc", [], "", "secrets guard"),
    ],
)
@pytest.mark.thorough
def test_the_printed_flags_permit_what_was_refused(furnished, script, flags, settings, reason):
    furnished.write("chio.toml", settings)
    flags = [*flags, "--env", f"ODD={ODD}", "--fail-on-deny"]
    refused = furnished.sh(f"exec 2> /dev/null; {script}", *flags)
    assert refused.returncode != 0 and reason in refused.stderr
    assert all(line.isprintable() and line.startswith("chio-run: ") for line in refused.stderr.split("\n")[:-1])
    ok(furnished.sh(script, *flags, *printed_flags(refused.stderr)))


def test_a_refused_look_up_also_says_how_to_write(furnished):
    refused = furnished.sh("echo x > ../data/new")
    assert f"permit with -r {furnished.top}/data (-w to change it too)" in refused.stderr
    ok(furnished.sh("echo x > ../data/new", "-w", furnished.top / "data"))


def test_the_whole_home_directory_is_never_proposed(project):
    script = f"echo x > {project.home}/new"
    refused = project.sh(script)
    assert f"create it, then permit with -w {project.home}/new\n" in refused.stderr
    (project.home / "new").touch()
    ok(project.sh(script, *printed_flags(refused.stderr)))


def test_no_flag_is_proposed_where_none_would_work(furnished):
    os.mkfifo(furnished.top / "fifo")
    (furnished.top / "dangling").symlink_to("nowhere")
    file = furnished.write("chio.toml", '[[rules]]\nname = "evidence"\ndeny = ["write"]\npaths = ["/workspace/docs"]')
    script = "exec 2> /dev/null; rm docs/a.md; ls ../fifo ../dangling ../state; chmod u+s src/a.py"
    by_rule, *others = furnished.sh(script).stderr.splitlines()[1:]
    assert by_rule.endswith(f"the rule evidence denies it; no flag permits it: change the rule in {file}")
    assert [line.endswith("; no flag permits it") for line in others] == [True] * 4
    assert "outside the grant; no flag permits it: change the rule" in furnished.sh("rm docs/a.md", *READ_ONLY).stderr


def test_running_out_of_calls_names_the_limit(furnished):
    refused = furnished.sh("cat src/a.py docs/a.md", "--max-calls", "1")
    assert "1 call allowed, 1 refused" in refused.stderr and "a higher --max-calls" in refused.stderr
    assert "2 calls allowed, none refused" in ok(furnished.sh("cat src/a.py docs/a.md", "--max-calls", "2")).stderr


def test_a_long_list_of_refusals_is_abridged(furnished):
    script = "exec 2> /dev/null; cat src/a.py; for name in 0 $(seq 0 11); do mkdir $name; done"
    first, *refusals, last = furnished.sh(script, *READ_ONLY).stderr.splitlines()
    assert "1 call allowed, 13 refused" in first
    assert len(refusals) == 10 and "refused write /workspace/0 (2 times)" in refusals[0]
    assert len(ok(furnished.ctl(*last.split("chioctl ")[1].split())).stdout.splitlines()) == 13


def test_odd_names_are_escaped_wherever_they_are_shown(furnished):
    result = furnished.run(*SOURCE_ONLY, "--", "test", "-e", ODD)
    assert f"refused read /workspace/{ODD_SHOWN}: " in result.stderr
    listed = ok(furnished.ctl("receipts")).stdout
    assert f"/workspace/{ODD_SHOWN}  [outside the grant]" in listed
    as_json = ok(furnished.ctl("receipts", "--json", "--path", ODD)).stdout
    assert as_json.isascii() and as_json.count("\n") == 1
    planned = ok(furnished.run("--plan", "-r", f"../{ODD}", "--", "echo", ODD)).stdout
    furnished.write(f"{ODD}/log", "not a log\n")
    verified = furnished.ctl("verify", f"{ODD}/log").stdout
    assert f"{ODD_SHOWN}/log: line 1" in verified
    assert (result.stderr + listed + as_json + planned + verified).replace("\n", "").isprintable()


def test_the_remedy_for_a_gate_names_the_tier_also_from_a_receipt(project):
    remedy = "permit with --gate standard_change=ask"
    assert remedy in project.sh("echo x > file", "--gate", "standard_change=deny").stderr
    assert remedy in project.ctl("why", "last").stdout
