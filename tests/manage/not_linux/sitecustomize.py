"""Takes from a Python process, and from its workers, what macOS does not have."""

import fcntl
import os
import select
import signal
import socket
import sys

_LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity posix_fadvise posix_fallocate copy_file_range fdatasync pipe2 waitid "
    "splice getxattr setxattr listxattr memfd_create eventfd pidfd_open getrandom O_TMPFILE O_PATH O_DIRECT O_NOATIME",
    fcntl: "F_SETLEASE F_GETLEASE F_SETPIPE_SZ",
    select: "epoll",
    signal: "sigwaitinfo sigtimedwait pidfd_send_signal SIGPWR SIGRTMIN SIGRTMAX",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK SO_PEERCRED",
}

for module, names in _LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)


def _refuse(event, arguments):
    subject = str(arguments[0]) if arguments else ""
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir") and subject.startswith(("/proc", "/sys", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", subject)
    if event == "import" and "inotify" in subject:
        raise ImportError(subject)
    if event == "ctypes.dlsym" and arguments[1] in ("prctl", "statx"):
        raise AttributeError(arguments[1])


sys.addaudithook(_refuse)
