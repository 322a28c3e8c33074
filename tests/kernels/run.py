"""Run the file tests, the self-test or any script on Debian's kernels, under qemu, as an ordinary user."""

import argparse
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import images
from images import GuestError


class Architecture(NamedTuple):
    debian: str
    machine: str
    qemu_package: str
    board: str
    processor: str
    console: str


X86_64 = Architecture("amd64", "x86_64", "qemu-system-x86", "q35", "Nehalem", "ttyS0")
ARM64 = Architecture("arm64", "aarch64", "qemu-system-arm", "virt", "cortex-a72", "ttyAMA0")
GUESTS = {
    "6.1": (X86_64, "linux-image-cloud-amd64"),
    "6.12": (X86_64, "linux-image-6.12-cloud-amd64"),
    "6.1-docker": (X86_64, "linux-image-cloud-amd64"),
    "6.1-arm64": (ARM64, "linux-image-cloud-arm64"),
}
BACKENDS = ("namespaces", "seccomp")
JOBS = Path(__file__).with_name("jobs")


def main():
    options = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that qemu and its disk go too
    images.CACHE.mkdir(parents=True, exist_ok=True)
    scripts = {name: (JOBS / f"{name}.sh").read_text() for name in options.job}
    scripts |= {path.name: path.read_text() for path in options.script}
    scripts |= {"command": f"#!/bin/sh\nexec {shlex.join(options.command)}\n"} if options.command else {}
    rows = []
    for guest in options.guest:
        for backend, name in product(["auto"] if guest.endswith("-docker") else options.backend or BACKENDS, scripts):
            print(f"== {guest}, {backend}: {name}", flush=True)
            started = time.monotonic()
            try:
                run_job(guest, backend, scripts[name], options)
                verdict = "passed"
            except GuestError as error:
                verdict = f"FAILED: {error}"
            rows.append((verdict, f"{guest:10} {backend:10} {name:10} {time.monotonic() - started:5.0f} s  {verdict}"))
    print(*(row for _, row in rows), sep="\n")
    return int(any(verdict != "passed" for verdict, _ in rows))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = sorted(path.stem for path in JOBS.glob("*.sh"))
    many = {"action": "append", "default": []}
    parser.add_argument("--guest", choices=GUESTS, help="default: all", **many)
    parser.add_argument("--backend", choices=BACKENDS, help="default: each; Docker's guest has no choice", **many)
    parser.add_argument("--job", choices=jobs, help="default: files and selftest", **many)
    parser.add_argument("--script", type=Path, help="a script of your own to run as a job", **many)
    parser.add_argument(
        "--copy", type=Path, metavar="DIRECTORY", help="give the guest a copy, at the same path", **many
    )
    parser.add_argument("--minutes", type=float, default=120, help="the time-out of each job (default: %(default)s)")
    parser.add_argument("command", nargs="*", help="after --, a command to run as a job")
    options = parser.parse_args()
    for path in options.script:
        if not path.is_file():
            parser.error(f"--script {path}: no such file")
    for path in options.copy:
        if not path.is_dir():
            parser.error(f"--copy {path}: no such directory")
    options.guest = options.guest or list(GUESTS)
    if not (options.job or options.script or options.command):
        options.job = ["files", "selftest"]
    return options


def run_job(guest, backend, script, options):
    architecture, package = GUESTS[guest]
    qemu = f"qemu-system-{architecture.machine}"
    images.install_on_host({qemu: architecture.qemu_package, "mkfs.ext4": "e2fsprogs", "python3.11": "python3.11"})
    root, kernel = images.root_disk(architecture.debian), images.kernel(architecture.debian, package)
    report = f"job-{secrets.token_hex(8)}-ended-with"  # so that nothing which the job prints is taken for it
    with tempfile.TemporaryDirectory(dir=images.CACHE) as top:
        directory, disk = Path(top, "files"), Path(top, "disk")
        (directory / "home").mkdir(parents=True)
        images.install_checkout(architecture.machine, directory / "venv")
        images.copy_checkout(directory / "checkout")
        shutil.copytree(kernel, directory / "kernel", ignore=shutil.ignore_patterns("vmlinuz"))
        copies = sorted(os.path.abspath(path) for path in options.copy)
        for path in copies:
            shutil.copytree(path, f"{directory}/copies{path}", symlinks=True, dirs_exist_ok=True)
        (directory / "copies.txt").write_text("".join(f"{path}\n" for path in copies))
        shutil.copy(Path(__file__).with_name("init.sh"), directory)
        if guest.endswith("-docker"):
            shutil.copytree(images.docker(architecture.debian), directory / "docker", True, copy_function=os.link)
            shutil.copy(Path(__file__).with_name("docker.sh"), directory)
        (directory / "backend").write_text(f"{backend}\n")
        (directory / "report").write_text(report)
        (directory / "job").write_text(script if script.startswith("#!") else f"#!/bin/sh\n{script}")
        (directory / "job").chmod(0o755)
        images.pack(directory, disk, "16G", owner=images.GUEST_UID)
        shutil.rmtree(directory)
        await_report([qemu, *qemu_options(architecture, kernel, root, disk)], report, options.minutes)


def qemu_options(architecture, kernel, root, disk):
    boot = f"console={architecture.console} root=PARTUUID={images.ROOT_ID:08x}-01 rootwait rw init=/init"
    boot += " quiet oops=panic panic=-1"
    # qemu translates a library again for each new address that it is loaded at, which more than doubles a start.
    boot += " norandmaps mitigations=off"
    # The guest's clock counts its instructions, so a slow host makes nothing in it time out. Idle time is
    # skipped, since with real idle time a guest has lost its disk to NVMe time-outs.
    speed = f"-accel tcg -cpu {architecture.processor} -icount shift=0,sleep=off"
    return [
        *f"-M {architecture.board} {speed} -smp 1 -m 3G -nodefaults -nic none -display none -no-reboot".split(),
        *("-serial", "stdio", "-kernel", kernel / "vmlinuz", "-append", boot),
        *("-device", "nvme,serial=disks"),
        *("-drive", f"file={root},format=raw,if=none,id=root,snapshot=on", "-device", "nvme-ns,drive=root,nsid=1"),
        *("-drive", f"file={disk},format=raw,if=none,id=job,cache=unsafe", "-device", "nvme-ns,drive=job,nsid=2"),
    ]


def await_report(command, report, minutes):
    """Show the guest's console. Raises unless it reports, in time, that its job succeeded."""
    status, deadline = None, time.monotonic() + minutes * 60
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as qemu:
        timer = threading.Timer(minutes * 60, qemu.kill)
        timer.start()
        try:
            for raw in qemu.stdout:
                line = raw.decode(errors="replace").rstrip()
                if line.startswith(report):
                    status = int(line.removeprefix(report))
                    break
                if "icount sleep disabled" not in line:  # qemu's remark on a guest that is idle while it boots
                    print(line, flush=True)
        finally:
            timer.cancel()
            qemu.kill()
    if status is None:
        is_late = time.monotonic() >= deadline
        raise GuestError(f"no report in {minutes:g} minutes" if is_late else "the guest stopped without a report")
    if status:
        raise GuestError(f"the job exited with {status}")


if __name__ == "__main__":
    sys.exit(main())
