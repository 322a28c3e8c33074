"""What a tracer could get wrong. Each check returns what it saw, which must be the same confined and unconfined."""

import ctypes
import errno
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading

libc = ctypes.CDLL(None, use_errno=True)
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def write(path, text):
    with open(path, "w") as file:
        file.write(text)
    os.chmod(path, 0o755)


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, **options).stdout


def error_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return None


def in_child(work):
    if not (child := os.fork()):
        try:
            work()
        finally:
            os._exit(99)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def own(field):
    with open("/proc/self/status") as status:
        return next(line.split()[1] for line in status if line.startswith(field))


@check
def chdir_leaves_no_descriptor_and_the_same_mask():
    os.makedirs("a/b", exist_ok=True)
    write("a/file", "")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    top, before = os.getcwd(), os.listdir("/proc/self/fd")
    errors = [error_of(os.chdir, path) for path in ("a/b", "missing", "../file", "")]
    seen = errors, os.path.relpath(os.getcwd(), top), output("/bin/pwd") == f"{top}/a/b\n"
    os.chdir(top)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    return seen, os.listdir("/proc/self/fd") == before, list(mask)


@check
def a_script_gets_its_words_variables_and_mask():
    write("script", '#!/bin/sh -e\nprintf "[%s]" "$0" "$@" "$X"\n')
    write("masked", "#!/bin/grep ^SigBlk\n")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    mask = output("./masked", "/proc/self/status")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    return output("./script", "", "a b", env={"X": "x"}), len(output("./script", *["y" * 100_000] * 3)), mask


@check
def a_failed_start_leaves_its_caller_as_it_was():
    write("script", "#!/bin/sh\n")
    write("text", "plain\n")
    cases = (
        ("./script", ["x", "y" * 200_000]),
        ("/bin/true", ["x", "y" * 200_000]),
        ("./text", ["x"]),
        ("./no", ["x"]),
    )
    return [error_of(os.execv, *case) for case in cases], own("SigBlk")


@check
def scripts_leave_nothing_in_the_memory_of_a_vforks_parent():
    def start():
        return status_of(os.posix_spawn("./script", ["x", *["y" * 100_000] * 4], {}))  # noqa: TID251

    write("script", "#!/bin/sh\nexit 5\n")
    start(), start()
    before = int(own("VmSize"))
    return {start() for _ in range(8)}, int(own("VmSize")) - before < 1500


@check
def a_second_thread_starts_a_program():
    def start(*command):
        threading.Thread(target=os.execv, args=[command[0], command]).start()
        threading.Event().wait()

    write("script", "#!/bin/sh\nexit 6\n")
    return status_of(in_child(lambda: start("/bin/sh", "-c", "exit 7"))), status_of(in_child(lambda: start("./script")))


@check
def a_program_starts_by_descriptor_or_with_no_words():
    by_descriptor = in_child(lambda: os.execve(os.open("/bin/sh", os.O_RDONLY), ["sh", "-c", "exit 8"], {}))
    return status_of(by_descriptor), status_of(in_child(lambda: libc.execve(b"/bin/true", None, None)))


@check
def signals_neither_interrupt_nor_repeat_a_file_call():
    def storm():
        while not os.kill(parent, signal.SIGUSR1):
            libc.usleep(100)

    parent, caught, errors = os.getpid(), [], set()
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))  # without SA_RESTART
    sender, rounds = in_child(storm), 0
    while rounds < 50 or len(caught) < 100:
        rounds += 1
        for call, *arguments in ((libc.mkdir, b"d", 0o700), (libc.chdir, b"."), (libc.rmdir, b"d")):
            if call(*arguments):
                errors.add(errno.errorcode[ctypes.get_errno()])
    os.kill(sender, signal.SIGKILL)
    return errors, status_of(sender), own("SigBlk")


@check
def a_child_stops_and_continues_amid_its_calls():
    def wander():
        while not select_now(reader):
            os.chdir(".")
            os.stat(".")
        os._exit(9)

    reader, writer = os.pipe()
    child, seen = in_child(wander), set()
    for _ in range(20):
        os.kill(child, signal.SIGSTOP)
        seen.add(os.WSTOPSIG(os.waitpid(child, os.WUNTRACED)[1]))
        os.kill(child, signal.SIGCONT)
        libc.usleep(300)
    os.write(writer, b".")
    return seen, status_of(child)


def select_now(fd):
    return libc.poll(ctypes.create_string_buffer(struct.pack("ihh", fd, 1, 0)), 1, 0)


@check
def a_filter_of_its_own_finds_no_tracer():
    def ask_for_a_tracer():
        call = 110 if os.uname().machine == "x86_64" else 173  # getppid
        steps = ((0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x7FF00000), (6, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc.prctl(38, 1, 0, 0, 0)
        libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))
        os._exit(libc.syscall(call) < 0 and ctypes.get_errno())

    return status_of(in_child(ask_for_a_tracer))


@check
def accept_gives_its_peer_and_can_be_interrupted():
    def interrupt(*_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise InterruptedError(errno.EINTR, "")

    with socket.create_server(("127.0.0.1", 0)) as server:
        signal.signal(signal.SIGALRM, interrupt)
        interrupted = error_of(lambda: (signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02), server.accept()))
        with socket.create_connection(server.getsockname()) as client:
            connection, peer = server.accept()
            connection.close()
            return interrupted, peer == client.getsockname()


if __name__ == "__main__":
    print(json.dumps({name: CHECKS[name]() for name in sys.argv[1:] or CHECKS}, default=sorted, indent=0))
