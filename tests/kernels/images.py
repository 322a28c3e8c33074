"""What a guest is made of: Debian 12's packages and this project's dependencies, kept under build/kernels."""

import hashlib
import inspect
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = REPOSITORY / "build/kernels"
GUEST_UID = 1000  # as in init.sh
GUEST_DISK = "/guest"

_PYTHON = "python3.11"  # Debian 12's. The host compiles for it, which would take an emulated guest minutes.
_PACKAGES = (
    "?essential ca-certificates curl git iproute2 kmod libseccomp2 make mawk mount openssl procps python3-venv tzdata"
)
_INIT = f"""#!/bin/sh
mount -t devtmpfs devtmpfs /dev
[ -b /dev/nvme0n1p1 ] && job=/dev/nvme0n2 || job=/dev/nvme0n1
until [ -b $job ]; do sleep 0.1; done
mount $job {GUEST_DISK} && exec sh {GUEST_DISK}/init.sh
"""
_STEP_SECONDS = 900
_SECTOR, _FIRST_SECTOR = 512, 2048
# Linux numbers the two disks in whichever order they answer, so the root is found by its partition table's id.
ROOT_ID = 0x6368696F


class GuestError(Exception):
    pass


def call(*command, **options):
    command = [os.fspath(word) for word in command]
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_STEP_SECONDS, env={**os.environ, "PATH": path}, **options
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GuestError(f"{command[0]}: {error}") from None
    if done.returncode:
        raise GuestError(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def install_on_host(packages_by_program):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [package for program, package in packages_by_program.items() if not shutil.which(program, path=path)]
    if missing:
        print(f"Installing {', '.join(missing)}", flush=True)
        apt = [*(["sudo"] if os.geteuid() else []), "apt-get"]
        call(*apt, "update")
        call(*apt, "install", "--yes", "--no-install-recommends", *missing)


def root_disk(architecture):
    """Packages are only unpacked, so this needs neither root nor a way to run the guest's programs."""

    def build(directory, scratch):
        root = scratch / "root"
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        _unpack(_download(architecture, scratch, "install", *_PACKAGES.split()), root)
        for unread in ("doc", "info", "locale", "man"):
            shutil.rmtree(root / "usr/share" / unread, ignore_errors=True)
        _compile(root / "usr/lib" / _PYTHON, f"/usr/lib/{_PYTHON}")
        (root / GUEST_DISK.lstrip("/")).mkdir()
        (root / "init").write_text(_INIT)
        (root / "init").chmod(0o755)
        pack(root, directory / "disk", "2G", 0, "-E", f"offset={_FIRST_SECTOR * _SECTOR}")
        with open(directory / "disk", "r+b") as disk:
            disk.truncate(_FIRST_SECTOR * _SECTOR + (2 << 30))
            disk.write(struct.pack("<440xI2x4xB3xII48xH", ROOT_ID, 0x83, _FIRST_SECTOR, (2 << 30) // _SECTOR, 0xAA55))

    return _cached(f"root-{architecture}", build, _PACKAGES + _INIT) / "disk"


def kernel(architecture, package):
    """A directory with `vmlinuz` and the modules that the cloud kernels don't have built in."""

    def build(directory, scratch):
        apt = _apt_options(architecture, scratch)
        needs = call("apt-cache", *apt, "depends", "--important", package).split()
        call("apt-get", *apt, "download", needs[needs.index("Depends:") + 1], cwd=scratch)
        _unpack(scratch.glob("*.deb"), scratch)
        shutil.copy(next(scratch.glob("boot/vmlinuz-*")), directory / "vmlinuz")
        for module in (found for name in ("fuse", "overlay") for found in scratch.rglob(f"{name}.ko*")):
            shutil.copy(module, directory)

    return _cached(package, build)


def docker(architecture):
    """The files of Debian's Docker, with AppArmor's parser, by which it loads its default profile."""

    def build(directory, scratch):
        for name in ("bin", "sbin", "lib", "lib64"):
            (directory / "usr" / name).mkdir(parents=True)
            (directory / name).symlink_to(f"usr/{name}")
        _unpack(_download(architecture, scratch, "install", "docker.io", "apparmor"), directory)
        shutil.rmtree(directory / "usr/share/doc")

    return _cached(f"docker-{architecture}", build)


def packaged_file(release, package, path):
    """One file from a package that suits every architecture."""

    def build(directory, scratch):
        call("apt-get", *_apt_options("amd64", scratch, release), "download", package, cwd=scratch)
        _unpack(scratch.glob("*.deb"), scratch)
        shutil.copy(scratch / path, directory / "file")

    return _cached(f"{package}-{release}", build, path) / "file"


def install_checkout(machine, venv):
    """A virtualenv for the guest, with a wheel of the checkout as it is now, committed or not."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 37)]
    platforms.append(f"--platform=manylinux2014_{machine}")

    def build(directory, scratch):
        _pip_install(directory, "--only-binary=:all:", *platforms, *wanted)

    shutil.copytree(_cached(f"dependencies-{machine}", build, repr(wanted)), venv, copy_function=os.link)
    _pip_install(venv, "--no-deps", REPOSITORY)
    (venv / "pyvenv.cfg").write_text("home = /usr/bin\n")
    for name in ("python", "python3"):
        (venv / "bin" / name).symlink_to(f"/usr/bin/{_PYTHON}")


def copy_checkout(target):
    """Without the package, so that the tests can import only the installed one."""
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file() and not name.startswith("chio_sandbox/"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, target / name)


def pack(directory, disk, size, owner, *options):
    as_owner = ("unshare", f"--map-user={owner}", f"--map-group={owner}")
    call(*as_owner, "mkfs.ext4", "-q", "-O", "^has_journal", *options, "-d", directory, disk, size)


def _cached(name, build, recipe=""):
    """The directory that `build` filled. It is built again when `recipe` or the source of `build` changes."""
    digest = hashlib.sha256((recipe + inspect.getsource(build)).encode()).hexdigest()[:12]
    directory = CACHE / f"{name}.{digest}"
    if not directory.exists():
        print(f"Building {name}", flush=True)
        for outdated in CACHE.glob(f"{name}.*"):
            shutil.rmtree(outdated)
        with tempfile.TemporaryDirectory(dir=CACHE) as top:
            made, scratch = Path(top, "made"), Path(top, "scratch")
            made.mkdir()
            scratch.mkdir()
            build(made, scratch)
            made.rename(directory)
    return directory


def _apt_options(architecture, scratch, release="bookworm"):
    """For an apt with this machine's settings and Debian mirrors, but with lists of its own and nothing installed."""
    known = call("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)")
    sources = {
        f"deb {uri} {suite.replace('bookworm', release)} main\n"
        for uri, _, suite in (line.rpartition(" ") for line in known.splitlines())
        if suite in ("bookworm", "bookworm-updates", "bookworm-security")
    }
    if not sources:
        raise GuestError("apt has no source for Debian 12 (bookworm); add one, or run this on Debian 12")
    for directory in ("lists/partial", "archives/partial", "empty"):
        (scratch / directory).mkdir(parents=True)
    (scratch / "sources.list").write_text("".join(sorted(sources)))
    (scratch / "status").touch()
    # Read after the machine's settings, whose hooks would act on the machine's own lists and archives.
    (scratch / "apt.conf").write_text(
        f"""
        #clear APT::Architectures;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        APT {{ Architecture "{architecture}"; Architectures "{architecture}"; Install-Recommends "false"; }};
        Dir::Etc {{ SourceList "{scratch}/sources.list"; SourceParts "{scratch}/empty"; }};
        Dir::State "{scratch}";
        Dir::State::status "{scratch}/status";
        Dir::Cache "{scratch}";
        """
    )
    options = ("--config-file", scratch / "apt.conf")
    call("apt-get", *options, "update", "--error-on=any")
    return options


def _download(architecture, scratch, *request):
    call("apt-get", *_apt_options(architecture, scratch), "--yes", "--download-only", *request)
    return sorted(scratch.glob("archives/*.deb"))


def _unpack(archives, directory):
    script = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink --no-same-owner -p -C "$1"'
    for archive in list(archives):
        call("bash", "-o", "pipefail", "-c", script, archive, directory)


def _pip_install(venv, *wanted):
    packages = f"lib/{_PYTHON}/site-packages"
    with tempfile.TemporaryDirectory(dir=CACHE) as top:
        target = Path(top, "target")
        pip = (sys.executable, "-m", "pip", "install", "--no-compile", "--python-version=3.11")
        call(*pip, "--target", target, *wanted)
        (venv / "bin").mkdir(exist_ok=True)
        for script in (target / "bin").iterdir():
            text = script.read_bytes().replace(os.fsencode(sys.executable), f"{GUEST_DISK}/venv/bin/python".encode())
            (venv / "bin" / script.name).write_bytes(text)
            (venv / "bin" / script.name).chmod(0o755)
        shutil.rmtree(target / "bin")
        _compile(target, f"{GUEST_DISK}/venv/{packages}")
        shutil.copytree(target, venv / packages, copy_function=os.link, dirs_exist_ok=True)


def _compile(directory, path_in_guest):
    call(_PYTHON, "-m", "compileall", "-qq", "-d", path_in_guest, directory)
