"""Which system calls a worker may make, and which our own processes keep. What isn't listed gets ENOSYS."""

# ruff: noqa: SIM905

import fcntl
import os
import socket

from msgspec import Struct

from chio_sandbox.linux import notifications

# Absent on purpose, so that programs fall back as they do on an older Linux: clone3 (a filter can't see its
# flags), io_uring (it makes calls that no filter sees), the keyrings, bpf, perf and userfaultfd.
ALLOWED = """
    accept accept4 access alarm arch_prctl bind brk capget capset chdir chmod chown clock_getres clock_gettime
    clock_nanosleep clone close close_range connect copy_file_range creat dup dup2 dup3 epoll_create epoll_create1
    epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 execve execveat exit exit_group faccessat
    faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync fgetxattr flistxattr flock
    fork fremovexattr fsetxattr fstat fstatfs fsync ftruncate futex futimesat get_mempolicy get_robust_list getcpu
    getcwd getdents getdents64 getegid geteuid getgid getgroups getitimer getpeername getpgid getpgrp getpid getppid
    getpriority getrandom getresgid getresuid getrlimit getrusage getsid getsockname getsockopt gettid gettimeofday
    getuid getxattr inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents
    io_pgetevents io_setup io_submit ioctl ioprio_get ioprio_set kill lchown lgetxattr link linkat listen listxattr
    llistxattr lremovexattr lseek lsetxattr lstat madvise mbind membarrier memfd_create mincore mkdir mkdirat mknod
    mknodat mlock mlock2 mlockall mmap mprotect mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend
    mq_unlink mremap msgctl msgget msgrcv msgsnd msync munlock munlockall munmap nanosleep newfstatat open openat
    openat2 pause personality pidfd_open pidfd_send_signal pipe pipe2 pkey_alloc pkey_free pkey_mprotect poll ppoll
    prctl pread64 preadv preadv2 prlimit64 process_vm_readv process_vm_writev pselect6 ptrace pwrite64 pwritev
    pwritev2 read readahead readlink readlinkat readv recvfrom recvmmsg recvmsg removexattr rename renameat
    renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min sched_getaffinity
    sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr
    sched_setparam sched_setscheduler sched_yield seccomp select semctl semget semop semtimedop sendfile sendmmsg
    sendmsg sendto set_mempolicy set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setitimer
    setpgid setpriority setregid setresgid setresuid setreuid setrlimit setsid setsockopt setuid setxattr shmat
    shmctl shmdt shmget shutdown sigaltstack signalfd signalfd4 splice stat statfs statx symlink symlinkat sync
    sync_file_range syncfs sysinfo tee tgkill time timer_create timer_delete timer_getoverrun timer_gettime
    timer_settime timerfd_create timerfd_gettime timerfd_settime times tkill truncate umask uname unlink unlinkat
    unshare utime utimensat utimes vfork vmsplice wait4 waitid write writev
""".split()

# Too new for some versions of libseccomp to know by name.
ALLOWED_BY_NUMBER = {
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "futex_waitv": 449,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "mseal": 462,
}

# These get EPERM, as they would for any unprivileged user.
FORBIDDEN = """
    acct chroot clock_settime delete_module finit_module fsconfig fsmount fsopen fspick init_module kexec_load mount
    move_mount open_by_handle_at open_tree pivot_root reboot setdomainname sethostname setns settimeofday swapoff
    swapon syslog umount2
""".split()

# TIOCSTI and TIOCLINUX push input into a terminal; TIOCSETD loads a line discipline into Linux.
FORBIDDEN_IOCTLS = (0x5412, 0x541C, 0x5423)

TAG_LIMIT = 10  # RLIMIT_LOCKS, which Linux ignores. It marks the processes of each command that joins a run.


class When(Struct, frozen=True):
    """A call, if these bits of one of its arguments have this value."""

    call: str
    argument: int
    value: int
    mask: int = 0xFFFFFFFF  # Linux reads these arguments as 32 bits


Calls = list[str | When]

_CLONE_THREAD, _CLONE_NEWUSER = 0x10000, 0x10000000
_FIONBIO, _FIOCLEX = 0x5421, 0x5451
_CHANGING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC  # before Linux 6.2, Landlock lets O_TRUNC pass with O_RDONLY
_PLAIN_FCNTLS = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD_CLOEXEC)

# Enough for Python to compute, to read files, and to use the descriptors that it has.
_ANY_PYTHON: Calls = [
    *"""
    access brk clock_getres clock_gettime clock_nanosleep close exit exit_group faccessat faccessat2 fstat futex getcwd
    getdents64 getegid geteuid getgid getpid getrandom gettid gettimeofday getuid lseek lstat madvise mmap mprotect
    mremap munmap nanosleep newfstatat poll ppoll pread64 read readlink readlinkat readv recvmsg restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sched_yield sendmsg sigaltstack stat statx time write writev
    """.split(),
    When("open", 1, os.O_RDONLY, _CHANGING),
    When("openat", 2, os.O_RDONLY, _CHANGING),
    *(When("fcntl", 1, command) for command in _PLAIN_FCNTLS),  # F_SETOWN would let it signal other processes
    *(When("ioctl", 1, request) for request in (_FIONBIO, _FIOCLEX)),
]
_IP_SOCKETS = [When("socket", 0, family) for family in (socket.AF_INET, socket.AF_INET6)]

# No Unix socket, since Landlock doesn't judge those before Linux 7.1, and one may lead to Docker or systemd.
HTTP_BROKER: Calls = [
    *_ANY_PYTHON,
    *"""
    accept4 bind connect epoll_create1 epoll_ctl epoll_pwait epoll_wait getpeername getsockname getsockopt memfd_create
    recvfrom rseq sched_getaffinity sendmmsg sendto set_robust_list setsockopt shutdown sysinfo uname
    """.split(),
    *_IP_SOCKETS,
    When("clone", 0, _CLONE_THREAD, _CLONE_THREAD),
    When("ioctl", 1, 0x541B),  # FIONREAD, which the resolver uses
]

CONNECTING_LAUNCHER: Calls = [
    *_ANY_PYTHON,
    *"connect getsockname getsockopt openat2 wait4".split(),
    When("socket", 0, socket.AF_UNIX),
]

ANCHOR: Calls = [
    *_ANY_PYTHON,
    *"mkdirat mknodat open openat openat2 pidfd_open renameat renameat2 symlinkat unlinkat utimensat wait4".split(),
]

INIT: Calls = [
    *_ANY_PYTHON,
    *_IP_SOCKETS,
    *"getpgid kill memfd_create process_vm_readv recvfrom sendto statfs uname wait4".split(),
    When("prlimit64", 1, TAG_LIMIT),
    *(When("ioctl", 1, request) for request in (notifications.RECEIVE, notifications.SEND, notifications.SET_FLAGS)),
]
STARTER_THREAD, INIT_THREADS = 2, (3, 4, 5)  # their ids in the sandbox

# A memfd is left only with MFD_NOEXEC_SEAL, which Linux has from 6.3. Programs fall back to a file in /dev/shm.
# With MFD_HUGETLB, that seal doesn't stop a chmod.
NOT_BESIDE_A_PROGRAM_LIST: Calls = [When("memfd_create", 1, 0, mask=8), When("memfd_create", 1, 4, mask=4)]

# The supervisor does file calls of every kind and runs git, so its list is of what it gives up.
NOT_FOR_THE_SUPERVISOR: Calls = [
    *FORBIDDEN,
    *"""
    add_key bpf clone3 connect io_uring_setup keyctl perf_event_open pidfd_getfd process_vm_readv process_vm_writev
    ptrace request_key socket socketpair unshare userfaultfd
    """.split(),
    When("clone", 0, _CLONE_NEWUSER, _CLONE_NEWUSER),
    *(When("ioctl", 1, request) for request in FORBIDDEN_IOCTLS),
]
