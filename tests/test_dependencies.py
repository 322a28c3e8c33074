"""What pyproject.toml declares. test_installed.py runs the lowest versions."""

import ast
import graphlib
import re
import sys
import tomllib

from support.project import REPOSITORY

SETTINGS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
NEEDED = SETTINGS["project"]["dependencies"]
OPTIONAL = [each for extra in SETTINGS["project"]["optional-dependencies"].values() for each in extra]


def modules_of(requirements):
    for package, module in (("pynacl", "nacl"), ("openai-agents", "agents"), ("mini-swe-agent", "minisweagent")):
        requirements = [each.replace(package, module) for each in requirements]
    return {re.match(r"opentelemetry|graphql|[\w-]+", each)[0].replace("-", "_") for each in requirements}


def imported_by(files):
    found = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.add(node.module)
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"chio_sandbox"}


def test_every_requirement_has_a_floor():
    for requirement in (*NEEDED, *OPTIONAL, *SETTINGS["build-system"]["requires"]):
        assert re.fullmatch(r"[\w-]+(\[\w+\])?>=[\d.]+(,<[\d.]+)?", requirement)


def test_the_package_declares_exactly_what_it_imports():
    files = set(REPOSITORY.glob("chio_sandbox/**/*.py")) - {REPOSITORY / "chio_sandbox/pytest_plugin.py"}
    for extra in ("inspect", "mini-swe-agent", "openai-agents"):
        stem = f"/chio_sandbox/adapters/{extra.replace('-', '_')}"
        files -= (adapter := {file for file in files if stem in str(file)})
        assert imported_by(adapter) - modules_of(NEEDED) == modules_of(
            SETTINGS["project"]["optional-dependencies"][extra]
        )
    otlp = REPOSITORY / "chio_sandbox/records/otlp.py"
    libpq = REPOSITORY / "chio_sandbox/store/postgres/connection.py"
    assert imported_by([libpq]) == modules_of(SETTINGS["project"]["optional-dependencies"]["postgres"])
    on_ray = {REPOSITORY / f"chio_sandbox/tasks/{name}.py" for name in ("connecting", "dispatching", "local_ray")}
    assert imported_by(on_ray) - modules_of(NEEDED) == {"ray"}
    assert imported_by(files - {otlp, libpq, *on_ray}) == modules_of(NEEDED)
    assert imported_by([otlp]) == modules_of(SETTINGS["project"]["optional-dependencies"]["otel"])


def test_the_extras_declare_what_the_rest_imports():
    files = [
        file for directory in ("tests", "fixtures", "benchmarks") for file in (REPOSITORY / directory).rglob("*.py")
    ]
    ours = {name for file in files for name in (file.stem, file.parent.name)}
    assert imported_by(files) - ours <= modules_of(NEEDED + OPTIONAL)


def test_no_modules_import_each_other_in_a_circle():
    """import-linter checks whole packages. This goes by module, and counts imports inside functions."""
    files = {
        ".".join(file.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): file
        for file in REPOSITORY.glob("chio_sandbox/**/*.py")
    }

    def imports(node):
        if isinstance(node, ast.ImportFrom) and node.module in files:
            yield from (name if (name := f"{node.module}.{each.name}") in files else node.module for each in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from imports(child)

    graph = {name: set(imports(ast.parse(file.read_bytes()))) for name, file in files.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files) > 100
