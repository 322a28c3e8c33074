"""Published projects, unmodified: each of their tests ends confined as it does natively, with nothing refused."""

import os
import re
import shutil
from collections import Counter

import pytest

from support.installing import fetched
from support.project import BIN, ok

pytestmark = pytest.mark.timeout(1800)

# Its dependencies are held to the time of its release: a later ws fails five of its tests natively.
WEBSOCKET = """
npm pack --silent @fastify/websocket@11.2.0 && tar xf *.tgz && cd package
npm install --before 2025-07-20 --ignore-scripts --no-audit --no-fund
"""
# With lists of its own, apt needs no root and changes nothing on the machine.
JANSSON = r"""
mkdir -p parts lists/partial cache
for file in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do
    test ! -f $file || sed -E 's/^(Types: )?deb /\1deb-src /; s/^Types: deb$/Types: deb-src/' $file > parts/${file##*/}
done
own=(-o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=$PWD/parts)
own+=(-o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD/cache)
apt-get -qq "${own[@]}" update && apt-get -qq "${own[@]}" source --download-only jansson
tar xf jansson_*.orig.tar.*[^c]
"""


def both_ways(project, source, *command):
    """What the command prints natively and confined, each time on a new copy at the same path."""
    project.env["PATH"] = f"{BIN}:{os.environ['PATH']}"
    for confining in ((), (BIN / "chio-run", "--fail-on-deny", "--")):
        shutil.rmtree(project.workspace)
        shutil.copytree(source, project.workspace, symlinks=True)
        result = ok(project.native(*confining, *command, timeout=800))
        print(*result.stderr.splitlines()[-1:] if confining else ())
        yield result.stdout


def test_a_node_project_that_listens_on_localhost(project):
    outputs = both_ways(project, fetched("websocket", WEBSOCKET) / "package", "npm", "test")
    native, confined = (sorted(re.findall(r"^ *(ok|not ok|✔|✖) (?:\d+ - )?([^(\n]*)", out, re.M)) for out in outputs)
    print("@fastify/websocket 11.2.0:", *(Counter(result for result, _ in each) for each in (native, confined)))
    assert len(native) > 50
    assert confined == native


def test_a_c_project_built_from_nothing(project):
    [source] = fetched("jansson", JANSSON).glob("jansson-*")
    script = "cmake -B out -DJANSSON_BUILD_DOCS=OFF && make -C out -j2 && ctest --test-dir out"
    outputs = both_ways(project, source, "sh", "-c", script)
    native, confined = (re.findall(r"Test +#\d+: (\S+) \.*[ *]+(\w+)", out) for out in outputs)
    print(f"{source.name}:", *(Counter(result for _, result in each) for each in (native, confined)))
    assert len(native) > 100
    assert confined == native
