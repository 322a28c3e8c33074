"""Run a command in what `docker run` makes with no options, by runc and with no daemon. It has no network."""

import argparse
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kernels import images
from kernels.images import REPOSITORY, GuestError, call

# Debian's release for each Docker. The older one's profile forbids process_vm_readv.
DOCKERS = {"20.10": "bookworm", "26.1": "trixie"}
USERS = {"root": 0, "ordinary": 1000}
_CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID
    SYS_CHROOT
""".split()  # noqa: SIM905
_MASKED = ("acpi", "asound", "kcore", "keys", "latency_stats", "sched_debug", "scsi", "timer_list", "timer_stats")
_READ_ONLY = ("bus", "fs", "irq", "sys", "sysrq-trigger")
_ARCHITECTURES = {"x86_64": ("amd64", "SCMP_ARCH_X86_64"), "aarch64": ("arm64", "SCMP_ARCH_AARCH64")}
_INERT = ["nosuid", "noexec", "nodev"]
_WHEELS = "/srv/wheels"


def main():
    options = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that the container goes too
    if os.geteuid():
        sys.exit("starting a container takes root, as Docker's daemon has; run this with sudo")
    images.CACHE.mkdir(parents=True, exist_ok=True)
    images.install_on_host({"runc": "runc"})
    failed = []
    for user in options.user or USERS:
        print(f"== Docker {options.docker}'s defaults, as {user}", file=sys.stderr, flush=True)
        failed += [user] if run(USERS[user], options) else []
    return f"FAILED as {' and '.join(failed)}" if failed else 0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--user", choices=USERS, action="append", help="default: each; the ordinary one has no capability")
    add("--docker", choices=DOCKERS, default="20.10", help="whose seccomp profile (default: %(default)s)")
    add("--read-only", action="store_true", help="as a restricted pod: only HOME and /tmp can be written")
    add("--fresh", action="store_true", help="start in a clone of HEAD with nothing installed; pip gets local wheels")
    add("--show", type=Path, action="append", default=[], metavar="DIRECTORY", help="add one of the host's, read-only")
    add("command", nargs="*", help="after --; default: tests/container/smoke.sh")
    return parser.parse_args()


def run(uid, options):
    with tempfile.TemporaryDirectory(prefix="chio-container-", dir="/var/tmp") as top:
        bundle = Path(top)
        (bundle / "config.json").write_text(json.dumps(configuration(bundle, uid, options)))
        runc, name = [shutil.which("runc") or "/usr/sbin/runc", "--root", f"{top}/runc"], f"chio-{secrets.token_hex(6)}"
        # Docker's root is an overlayfs too. The mount is in a namespace that ends with runc.
        layers = ",".join(_layers(bundle, "root", bundle / "image"))
        script = f'mount -t overlay -o {shlex.quote(layers)} overlay root && exec "$@"'
        (bundle / "root").mkdir()
        try:
            command = ["unshare", "--mount", "sh", "-c", script, "sh", *runc, "run", name]
            return subprocess.run(command, cwd=bundle, stdin=subprocess.DEVNULL).returncode
        finally:
            subprocess.run([*runc, "delete", "--force", name], capture_output=True)


def configuration(bundle, uid, options):
    home = "/home/tester" if uid else "/root"
    capabilities = [] if uid else [f"CAP_{name}" for name in _CAPABILITIES]
    # As in Docker's images of Python, `python3` is the one that we run on.
    path = [f"{sys.base_prefix}/bin", "/usr/local/bin", "/usr/bin", "/bin"]
    variables = {"HOME": home, "LANG": "C.UTF-8", "CHIO_TEST_CONTAINER": "1"}
    variables |= {
        name: os.environ[name] for name in ("CHIO_TEST_ALL", "CHIO_TEST_GIT", "CHIO_TEST_STRICT") if name in os.environ
    }
    shown = {Path(sys.base_prefix), *map(Path.resolve, options.show)}
    shown |= {Path(variables["CHIO_TEST_GIT"]).parent} if "CHIO_TEST_GIT" in variables else set()
    _make_image(image := bundle / "image", home, uid)
    if options.fresh:
        directory = "/src"
        _clone(image, directory, uid)
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": _WHEELS}
        path.insert(0, f"{home}/.local/bin")
    else:
        directory = str(REPOSITORY)
        shown |= {REPOSITORY, Path(sys.prefix)}
        variables["PYTEST_ADDOPTS"] = "-p no:cacheprovider"
        path.insert(0, f"{sys.prefix}/bin")
    writable = [home, "/tmp"] if options.read_only else []
    return {
        "ociVersion": "1.0.2",
        "hostname": "container",
        "root": {"path": "root", "readonly": options.read_only},
        "process": {
            "args": options.command or ["sh", "tests/container/smoke.sh"],
            "cwd": directory,
            "env": [f"{name}={value}" for name, value in {**variables, "PATH": ":".join(path)}.items()],
            "user": {"uid": uid, "gid": uid},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": options.read_only,
        },
        "mounts": [
            _mount("/proc", "proc", *_INERT),
            _mount("/dev", "tmpfs", "nosuid", "strictatime", "mode=755", "size=65536k"),
            _mount("/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
            _mount("/dev/shm", "tmpfs", *_INERT, "mode=1777", "size=65536k"),
            _mount("/dev/mqueue", "mqueue", *_INERT),
            _mount("/sys", "sysfs", *_INERT, "ro"),
            _mount("/sys/fs/cgroup", "cgroup", *_INERT, "ro"),
            *(
                _mount(f"/{name}", "overlay", *_layers(bundle, name, f"/{name}"), *["ro"] * options.read_only)
                for name in ("usr", "etc", "var/lib/dpkg")
            ),
            *(_mount(place, "bind", "bind", source=f"{image}{place}") for place in writable),
            _mount("/etc/hosts", "bind", "bind", source=f"{image}/hosts"),
            *(_mount(place, "bind", "bind", "ro", source=place) for place in sorted(map(str, shown))),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("mount", "network", "uts", "pid", "ipc", "cgroup")],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},  # runc adds the plain ones
            "maskedPaths": [*(f"/proc/{name}" for name in _MASKED), "/sys/firmware"],
            "readonlyPaths": [f"/proc/{name}" for name in _READ_ONLY],
            "seccomp": seccomp_rules(_profile(DOCKERS[options.docker]), capabilities),
        },
    }


def seccomp_rules(profile, capabilities):
    """A Docker profile has rules that depend on the container's capabilities and on the processor."""
    debian, native = _ARCHITECTURES[os.uname().machine]

    def applies(rule):
        wanted, unwanted = rule.get("includes") or {}, rule.get("excludes") or {}
        return (
            debian in wanted.get("arches", [debian])
            and debian not in unwanted.get("arches", [])
            and set(wanted.get("caps", [])) <= set(capabilities)
            and set(unwanted.get("caps", [])).isdisjoint(capabilities)
        )

    others = next(each["subArchitectures"] for each in profile["archMap"] if each["architecture"] == native)
    return {**profile, "architectures": [native, *others], "syscalls": list(filter(applies, profile["syscalls"]))}


def _profile(release):
    source = "usr/share/gocode/src/github.com/docker/docker/profiles/seccomp/default.json"
    return json.loads(images.packaged_file(release, "golang-github-docker-docker-dev", source).read_text())


def _make_image(image, home, uid):
    for name in ("tmp", "var/tmp", "var/cache", "run", "srv", "home", "root", home[1:]):
        (image / name).mkdir(parents=True, exist_ok=True)
    for name in ("tmp", "var/tmp"):
        (image / name).chmod(0o1777)
    os.chown(f"{image}{home}", uid, uid)
    for link in filter(Path.is_symlink, Path("/").iterdir()):
        (image / link.name).symlink_to(link.readlink())
    (image / ".dockerenv").touch()
    (image / "hosts").write_text("127.0.0.1 localhost container\n::1 localhost ip6-localhost ip6-loopback\n")


def _clone(image, directory, uid):
    call("git", "clone", "--quiet", "--no-hardlinks", REPOSITORY, f"{image}{directory}")
    wanted = (f"{image}{directory}[test]", "hatchling", "editables", "pip", "pipx")
    call(sys.executable, "-m", "pip", "download", "--dest", f"{image}{_WHEELS}", *wanted)
    call("chown", "-R", f"{uid}:{uid}", f"{image}{directory}")


def _layers(bundle, name, lower):
    for part in ("upper", "work"):
        (bundle / part / name).mkdir(parents=True)
    return f"lowerdir={lower}", f"upperdir={bundle}/upper/{name}", f"workdir={bundle}/work/{name}"


def _mount(destination, kind, *options, source=None):
    return {"destination": destination, "type": kind, "source": source or kind, "options": options}


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GuestError as error:
        sys.exit(str(error))
