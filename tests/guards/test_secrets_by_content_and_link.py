import pytest

from chio_sandbox.brokers.files.view import Resource, View
from chio_sandbox.guards.secret_names import Suspicion, suspicion_of
from chio_sandbox.policy.guards.secret_symlinks import SymlinkSearch
from support.attempts import Denied, Fails, attempt, on_host
from support.project import ok

RANDOM = "q7Zp2Lk9Xw4Rt8Vb3Nm6Hs1D"  # made up


@pytest.mark.parametrize("original", [".env", "prod.env", "id_rsa", ".netrc", ".npmrc", "secrets.yaml", "a.tfvars"])
def test_a_backup_is_as_suspect_as_its_original(original):
    forms = ("#{}#", ".{}.swp", "{}~", "{}.~2~", "{}.bak", "{}.OLD.1", "{} copy", "{} copy 2", "{} (1)", "{} - Copy")
    forms += ("Copy of {}", "{}.2026-01-31", "{}_backup", "{}.orig", "{}.save", ".{}.un~")
    found = {form: suspicion_of(f"/workspace/{form.format(original)}") for form in forms}
    assert [form for form in forms if found[form] < suspicion_of(f"/workspace/{original}")] == []
    assert all(found.values())


@pytest.mark.parametrize("name", ["notes.txt.bak", "main.c~", "libenv.so.1", "environment", ".git/config"])
def test_other_names_are_not_suspect(name):
    assert suspicion_of(f"/workspace/{name}") is Suspicion.NONE


def test_settings_are_judged_by_content(project):
    secret = {
        "pip.conf": "[global]\nindex-url = https://ada:word@index.invalid/simple\n",
        ".mcp.json": f'{{"mcpServers": {{"a": {{"env": {{"SEARCH_KEY": "{RANDOM}"}}}}}}}}',
        "infra/prod.auto.tfvars": 'db_password = "hunter2"\n',
        "secrets.yaml": f"weather: {RANDOM}\n",
        "appsettings.Development.json": f'{{"ApiKey": "{RANDOM}"}}',
        "site/local_settings.py": f'SECRET_KEY = "{RANDOM}"\n',
        "lang/secrets.yaml": "password: word\n",
        "locales/en/auth.json": f'{{"token": "{RANDOM}"}}',
        "kubeconfig.prod": "password: word\n",
        "pip.conf.bak": "index-url = https://ada:word@index.invalid/simple\n",
    }
    harmless = {
        "ok/pip.conf": "[global]\nindex-url = https://index.invalid/simple\n",
        "ok/mcp.json": '{"mcpServers": {"a": {"env": {"TOKEN": "${TOKEN}"}}}}',
        "ok/dev.tfvars": 'ami = "ami-0c55b159cbfafe1f0"\nregion = "eu-west-1"\n',
        "ok/secrets.yaml": f"weather: ENC[AES256_GCM,data:{RANDOM}]\n",
        "ok/compose.yaml": "POSTGRES_PASSWORD: postgres\n",
        "ok/de.json": f'{{"password": "Passwort", "nextPageToken": "{RANDOM}"}}',
        "ok/locales/en/auth.json": '{"password": "Password"}',
        "ok/.mypy_cache/3.11/token.meta.json": '{"hash": "3f2a9c1e7b4d4e8a9c3f1a2b3c4d5e6f"}',
        "ok/secrets.example.yaml": "password: hunter2\n",
        "ok/kubeconfig.go": "user := User{Token: token}\n",
        "ok/large.json": "[" + "0," * (3 << 20) + "0]",
    }
    for name, content in (secret | harmless).items():
        project.write(name, content)
    refused = (Denied(form.format(name)) for name in secret for form in ("cat {}", "mv {} loose"))
    attempt(project, [*refused, *(f"cat {name} > /dev/null; echo >> {name}; rm {name}" for name in harmless)])


def test_a_build_can_clean_output_that_holds_a_key_but_not_move_it(project):
    project.write("out/manifest.json", f'{{"encryptionKey": "{RANDOM}"}}')
    project.write("chio.toml", '[[rules]]\nname = "drop"\ndeny = ["read"]\npaths = ["/workspace/drop/*"]\n')
    project.write("drop/note")
    assert "-w out/manifest.json" in project.sh("mv out/manifest.json plain").stderr
    moves = ("mv out/manifest.json drop/plain", "mv out drop/out", "ln out/manifest.json drop/plain")
    attempt(project, [*map(Denied, ("cat out/manifest.json", *moves)), "touch own; mv own drop/own", "rm -r out"])
    assert not (project.workspace / "out").exists()


def test_cleaning_does_not_uncover_gits_copy_of_a_key(project):
    project.write("app.json", f'{{"encryptionKey": "{RANDOM}"}}')
    on_host(project, "git init -q; git add .; git commit -qm one; git rm -q --cached app.json")
    assert RANDOM not in project.sh("rm app.json; git show HEAD:app.json").stdout
    assert RANDOM in project.read("app.json")


def test_an_edit_to_a_tracked_file_is_refused_only_if_it_adds_a_credential(project):
    for name in ("edited.tfvars", "filled.tfvars"):
        project.write(name, 'password = "for-tests"\n')
    on_host(project, "git init -q; git add .; git commit -qm one; git gc -q")
    on_host(project, """echo 'size = 2' >> edited.tfvars; echo 'token = "real"' >> filled.tfvars""")
    attempt(project, ["git diff edited.tfvars | grep size", Denied("cat filled.tfvars")])


@pytest.mark.thorough
@pytest.mark.parametrize("padding", [0, 1200])
def test_a_link_at_any_depth_guards_its_target(project, padding):
    for number in range(padding):
        project.write(f"pad/{number}")
    for name in ("v1/prod", "linked-hard"):
        project.write(name, "# ours\nexport TOKEN=1\n")
    project.write("v1/npm", "_authToken=word\n")
    project.write("v1/other", "SIZE=1\n")
    on_host(
        project, "mkdir -p a/b/c; ln -s v1 now; cd a/b/c; ln -s ../../../now/prod .env; ln -s ../../../v1/npm .npmrc"
    )
    on_host(project, "ln linked-hard a/b/c/hard.env")
    # Each is the first thing that its run does, so nothing else has set the search off.
    for first in ("cat v1/prod", "cat v1/npm", "cat linked-hard", "rm now", "mv a z"):
        attempt(project, [Denied(first), Denied("rm a/b/c/.env"), Denied("mv v1 v2"), "cat v1/other"])


@pytest.mark.thorough
@pytest.mark.parametrize("linking", ["ln -s ../../notes.py", "ln notes.py"])
def test_a_link_that_a_worker_made_in_advance_is_found_in_a_large_tree(project, linking):
    for number in range(1200):
        project.write(f"pad/{number}")
    attempt(project, [f"mkdir -p a/b; touch notes.py; {linking} a/b/prod.tfvars"])
    on_host(project, "echo 'password = \"word\"' > a/b/prod.tfvars")
    attempt(project, [Denied("cat notes.py")])


def test_a_start_does_not_search_a_large_tree(project):
    for number in range(1200):
        project.write(f"pad/{number}")
    search = SymlinkSearch(View([Resource("/workspace", str(project.workspace))]), [str(project.workspace)])
    assert not search.is_complete
    assert (search.complete(), search.is_complete) == (None, True)


def test_reading_other_files_completes_the_search_of_a_large_tree(project):
    for number in range(1200):
        project.write(f"pad/{number}")
    project.write("notes.txt", "plain words\n" * 2000)
    project.write("notes.py", "password = 'word'\n")
    on_host(project, "mkdir -p a/b; ln -s ../../notes.py a/b/prod.tfvars")
    attempt(project, ["cat notes.txt", Denied("cat notes.py")])


def test_shutting_the_directory_of_a_link_does_not_free_its_target(ordinary_project):
    project = ordinary_project
    project.write("conf/prod", "TOKEN=1\n")
    project.write("notes", "plain words\n")
    on_host(project, "mkdir api; ln -s ../conf/prod api/.env")
    attempt(project, ["chmod 0 api"])
    assert "chmod u+rx" in attempt(project, [Denied("cat conf/prod"), "cat notes"]).stderr


def test_what_a_worker_wrote_is_readable_until_the_user_edits_it(project):
    attempt(project, ["mkdir app; echo A=1 > app/.env; echo 'password = \"x1\"' > a.tfvars"])
    attempt(project, ["grep A=1 app/.env; cat a.tfvars; mv app web; cat web/.env; echo B=2 >> web/.env"])
    attempt(project, ["grep B=2 web/.env"])
    on_host(project, "echo C=real >> web/.env")
    attempt(project, [Denied("cat web/.env")])


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [("-w", ".env"), ("--no-guard", "secrets")])
def test_a_run_that_was_given_a_secret_does_not_free_it_for_the_next(project, flags):
    project.write(".env", "TOKEN=1\n")
    attempt(project, ["echo B=2 >> .env; cp .env .env.bak"], *flags)
    attempt(project, [Denied("cat .env"), Denied("cat .env.bak")])


@pytest.mark.thorough
def test_one_file_can_be_granted(project):
    project.write(".env", "TOKEN=1\n")
    project.write(".env.prod", "TOKEN=2\n")
    said = attempt(project, [Denied("cat .env"), Denied("rm .env.prod")]).stderr
    assert "permit with -r .env\n" in said
    assert "permit with -w .env.prod\n" in said
    attempt(project, ["grep TOKEN .env", Denied("echo >> .env"), Denied("cat .env.prod")], "-r", ".env")
    attempt(project, [Denied("cat .env")], "-r", ".")
    issued = ok(project.ctl("grant", "--to", "bob", "-r", ".env", "--out", "../g.json"))
    assert "opens" in issued.stdout
    attempt(project, ["grep TOKEN .env", Denied("cat .env.prod")], "--grant", "../g.json")


def test_only_the_user_can_grant_a_secret_file(project):
    project.write(".env", "TOKEN=1\n")
    attempt(project, [Fails("chio-run --allow /workspace/.env:read -- cat .env")], "--delegable")
    project.write("chio.toml", '[grant.resources]\n"/workspace/.env" = ["read"]\n[run]\nread = [".env"]\n')
    attempt(project, [Denied("cat .env")])


@pytest.mark.thorough
@pytest.mark.parametrize("shut", ["a", "hop"])
def test_shutting_a_directory_that_the_search_has_passed_frees_no_target(ordinary_project, shut):
    project = ordinary_project
    project.write("conf/prod", "TOKEN=1\n")
    on_host(project, "mkdir -p hop a/pad a/b/c; ln -s ../conf hop/now; ln -s ../../../hop/now/prod a/b/c/.env")
    on_host(project, "cd a/pad; seq 1200 | xargs touch")
    said = attempt(project, [f"chmod 0 {shut}", Denied("cat conf/prod"), f"chmod 700 {shut}"]).stderr
    assert "chmod u+rx" in said


@pytest.mark.thorough
@pytest.mark.parametrize("first", ["mv a z", "rm a/b/c/local_settings.py", "rm now.d", "mv other.py now.d -T"])
def test_a_link_that_is_named_like_code_stays_while_the_search_is_unfinished(project, first):
    project.write("v1/prod", f'SECRET_KEY = "{RANDOM}"\n'), project.write("other.py")
    on_host(project, "mkdir -p pad a/b/c; ln -s v1 now.d; ln -s ../../../now.d/prod a/b/c/local_settings.py")
    on_host(project, "cd pad; seq 1200 | xargs touch")
    attempt(project, [Denied(first), Denied("cat v1/prod")])
