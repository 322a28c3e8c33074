import pytest

from support.attempts import Denied, Fails, attempt, on_host, refusing_guards

PAGER = r"printf '[core]\npager = mine\n'"


@pytest.fixture
def repository(project):
    on_host(project, "git init -q; echo one > file; git add .; git commit -qm one")
    return project


@pytest.mark.thorough
def test_everyday_git_meets_no_refusal(ordinary_project):
    on_host(ordinary_project, "git init -q")
    commands = [
        "git init; echo one > file; git add .; git commit -m one; git config user.name Ada; git branch -m trunk",
        "git init --bare --shared up.git; git remote add origin $PWD/up.git; git push -u origin trunk",
        "git remote add far ssh://[::1]/a.git; git remote rename far near; git remote remove near",
        "git clone -b trunk up.git copy; cd copy; git commit --allow-empty -m two; git push; git gc",
        "git pull --ff-only; git checkout -b topic --track origin/trunk; git branch -m topic hooks/config",
        "echo two > file; git stash; git stash pop; git commit -am two; git rebase --force-rebase HEAD~1",
        "git checkout trunk; git merge hooks/config; git branch -D hooks/config; git tag v1; git gc",
        "git worktree add trees/a; git -C trees/a commit --allow-empty -m a; git worktree move trees/a trees/b",
        "git -C trees/b sparse-checkout set docs; git worktree remove trees/b",
        "git submodule add -b trunk $PWD/up.git libs/sub; git commit -m sub; git mv libs/sub sub; git commit -m moved",
        "git submodule deinit sub; git submodule update --init; test -f sub/file",
        "git worktree add tree; git -C tree submodule update --init; git worktree remove --force tree",
        "git clone --recurse-submodules . whole; test -f whole/sub/file; git -C whole worktree add inner",
        "git clone --mirror . mirror.git; mv mirror.git moved.git; mv copy renamed; git -C renamed status",
        "git init fresh; git -C fresh commit --allow-empty -m one; rm -rf fresh renamed whole moved.git up.git",
    ]
    attempt(ordinary_project, commands, "--fail-on-deny")


def test_the_users_own_settings_survive_everyday_changes(repository):
    on_host(repository, r"""git config core.pager less; printf '[alias]\n\tl = log \\\n --oneline\n' >> .git/config""")
    commands = ["git remote add origin ../up; git config branch.main.remote origin; git branch -m trunk; git l"]
    attempt(repository, [*commands, "git remote remove origin"], "--fail-on-deny")
    assert on_host(repository, "git config core.pager") == "less\n"


def test_hooks(repository):
    on_host(repository, "echo kept > .git/hooks/pre-push; git init -q deep/er; git init -q --bare bare")
    hooks = (".git/hooks", "deep/er/.git/hooks", "bare/hooks")
    attempt(
        repository,
        [
            "mkdir stage; touch stage/pre-commit mine",
            *(Denied(f"{way} {folder}/pre-commit") for folder in hooks for way in ("touch", "mv mine", "ln -s mine")),
            Denied("mv .git/hooks/pre-commit.sample .git/hooks/pre-commit"),
            *(Denied(f"{way} .git/hooks/pre-push") for way in ("chmod +x", "rm", "echo x >")),
            Denied("ln .git/hooks/pre-push alias"),
            Denied("exchange stage bare/hooks"),
            "rm -r bare/hooks",
            Denied("mv stage bare/hooks"),
            Denied("ln -s ../stage bare/hooks"),
            Denied("mv .git elsewhere"),
            "mkdir -p src/objects src/refs src/hooks; touch src/hooks/use.js; echo text > src/config",
        ],
    )
    assert repository.read(".git/hooks/pre-push") == "kept\n"
    assert refusing_guards(repository) == {"host-executed"}


def test_config_is_judged_by_content_and_left_whole(repository):
    on_host(repository, "git config core.editor 'vi -n'")
    before = repository.read(".git/config")
    settings = ("core.fsmonitor mine", "core.hooksPath h", "alias.st '!mine'", "include.path ../a", "core.worktree /")
    attempt(
        repository,
        [
            *(Fails(f"git config {setting}") for setting in settings),
            Fails("git remote add origin 'ext::mine'"),
            f"{PAGER} > bad; cp .git/config good",
            Denied("mv bad .git/config"),
            Denied("exchange bad .git/config"),
            Denied("exchange .git/config bad"),
            Denied("cat bad >> .git/config"),
            Denied("cat bad > .git/config"),
            Denied("dd if=bad of=.git/config conv=notrunc"),
            Denied("truncate -s -4 .git/config"),
            Denied("truncate -s +4 .git/config"),
            Denied("cp bad .git/config.worktree"),
            Denied("mv bad .git/config.lock"),
            Denied("ln .git/config alias"),
            Denied("ln -sf ../good .git/config"),
            Denied("exec 3>> good; mv good .git/config"),
            Denied("ln good second; mv good .git/config"),
        ],
    )
    assert repository.read(".git/config") == before
    assert refusing_guards(repository) == {"host-executed"}
    attempt(
        repository,
        [
            r"printf '[user]\nname = Ada\n' >> .git/config; cp .git/config copy; cat copy > .git/config",
            r"printf '[core]\n' >> .git/config",
            Denied("echo pager = mine >> .git/config"),
        ],
    )
    assert repository.read(".git/config") == before + "[user]\nname = Ada\n[core]\n"


def test_pointers_and_links(repository):
    on_host(repository, "git worktree add -q tree")
    misleading = ("/elsewhere", "../stage", "../.git/modules/../../stage", "x/.git/modules/a", "/x/.git/modules/a")
    attempt(
        repository,
        [
            "mkdir -p sub stage deep/er; git init --bare bare",
            *(Denied(f"echo 'gitdir: {target}' > sub/.git") for target in misleading),
            Denied("echo 'gitdir: /elsewhere' > tree/.git"),
            Denied("echo 'gitdir: ../stage' > mine; mv mine sub/.git"),
            Denied("ln -s ../stage deep/.git"),
            'echo "gitdir: $PWD/deep/.git/modules/a" > deep/er/.git',
            Denied("mv deep/er shallow"),
            Denied("echo ../stage > .git/commondir"),
            Denied("echo /elsewhere > .git/worktrees/tree/commondir"),
            Denied("ln -s ../stage .git/modules"),
            Denied("ln -sf config .git/COMMIT_EDITMSG"),
            Denied("ln -s config bare/FETCH_HEAD"),
            "ln -s ../../file stage/HEAD",
            Denied("mv stage bare/logs"),
        ],
    )
    assert on_host(repository, "git -C tree branch --show-current") == "tree\n"


def test_a_folder_is_judged_when_it_becomes_gits(project):
    markers = {"HEAD": "echo 'ref: refs/heads/main' > HEAD", "objects": "mkdir objects", "refs": "ln -s testing refs"}
    contents = (f"{PAGER} > config", "mkdir hooks; touch hooks/post-update", "ln -s config FETCH_HEAD")
    commands = []
    for number, content in enumerate(contents):
        for last in markers:
            folder = f"{last}{number}"
            others = "; ".join(command for name, command in markers.items() if name != last)
            commands += [f"mkdir {folder}; cd {folder}; {content}; {others}", Denied(f"cd {folder}; {markers[last]}")]
        commands += [f"mkdir in{number}", Denied(f"mv HEAD{number} in{number}/.git")]
    commands += [
        "mkdir -p open/objects open/refs common",
        Denied("exec 3> open/config; touch open/HEAD"),
        "echo /elsewhere > common/commondir",
        Denied("touch common/HEAD"),
    ]
    attempt(project, commands)


def test_what_the_users_settings_already_name(repository):
    project = repository
    project.write("conf/shared", '[include]\npath = nested\n[filter "x"]\nclean = sh tools/clean %f\n')
    for name in ("tools/clean", "tools/watch", "tools/check", "tools/diff"):
        project.write(name)
    project.write("../xdg/git/config", "[diff]\nexternal = tools/diff\n")
    on_host(
        project,
        """git config core.hooksPath .githooks; git config include.path ../conf/shared
        git config core.fsmonitor './tools/watch --quick'; mkdir .githooks; ln -s ../tools/check .githooks/pre-push""",
    )
    named = (".githooks/pre-commit", "conf/shared", "conf/nested", "tools/clean", "tools/watch", "tools/check")
    commands = [Denied(f"echo x >> {name}") for name in (*named, "tools/diff")]
    commands += [Denied("mv conf other"), "touch conf/other tools/other sh"]
    attempt(project, commands, env={"XDG_CONFIG_HOME": str(project.top / "xdg")})


def test_the_hook_folder_of_a_linked_work_tree(repository):
    on_host(repository, "git config core.hooksPath .githooks; git worktree add -q ../tree")
    attempt(repository, [Denied("mkdir .githooks"), Denied("rm .git"), "touch other"], cwd=repository.top / "tree")


def test_the_workspace_keeps_its_git_folder(project):
    on_host(project, "mkdir .git")
    attempt(project, [Denied("rmdir .git"), "touch .git/index", Denied("mv .git old"), "rm .git/index"])


def test_a_checkout_never_silently_loses_a_guarded_file(repository):
    on_host(
        repository,
        """mkdir .vscode; echo one > .vscode/tasks.json; mkdir app; ln -s ../.vscode app/.vscode
        git add .; git commit -qm tasks; git checkout -qb changed; ln -sfn ../other app/.vscode
        echo two > .vscode/tasks.json; git commit -qam two; git checkout -q main""",
    )
    commands = [
        f"git checkout -f {to} || true; grep one app/.vscode/tasks.json" for to in ("changed", "main~1", "main")
    ]
    run = attempt(repository, commands)
    assert "/workspace/.vscode/tasks.json" in run.stderr
    assert on_host(repository, "git status --short") == ""
