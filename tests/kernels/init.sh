#!/bin/sh
# A guest's process 1: set the machine up as a distribution would, run the job as an ordinary user, and report.
# Linux panics if this exits early, and that ends qemu with no report.
set -e
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir -p /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# What the packages' scripts would have done.
cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
echo 'tester:x:1000:1000::/guest/home:/bin/sh' >> /etc/passwd
echo 'tester:x:1000:' >> /etc/group
echo '127.0.0.1 localhost guest' > /etc/hosts
ln -s mawk /usr/bin/awk
ln -s which.debianutils /usr/bin/which
hostname guest
ldconfig

for module in /guest/kernel/*.ko*; do insmod "$module"; done
chmod 666 /dev/fuse
ip link set lo up

# As systemd delegates: the user owns a subtree, and the job runs in a leaf of it.
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
delegated=/sys/fs/cgroup/tester
mkdir -p $delegated/job
for group in /sys/fs/cgroup $delegated; do echo '+cpu +memory +pids' > $group/cgroup.subtree_control; done
chown -R tester:tester $delegated/job
(cd $delegated && chown tester:tester . cgroup.procs cgroup.subtree_control cgroup.threads)

while read -r path; do
    mkdir -p "$path"
    mount --bind "/guest/copies$path" "$path"
done < /guest/copies.txt
chmod 755 /root

echo "Linux $(uname -rm)"
read -r backend < /guest/backend
[ "$backend" = namespaces ] || echo 1 > /proc/sys/kernel/yama/ptrace_scope  # as on Ubuntu
status=0
if [ -d /guest/docker ]; then
    . /guest/docker.sh
else
    mkfifo /run/output
    chown tester /run/output
    cat /run/output &
    (
        echo 0 > $delegated/job/cgroup.procs
        ulimit -H -n 524288
        cd /guest/checkout
        exec setpriv --reuid tester --regid tester --clear-groups \
            env -i HOME=/guest/home USER=tester LANG=C.UTF-8 PATH=/guest/venv/bin:/usr/bin:/bin \
            CHIO_BIN=/guest/venv/bin CHIO_BACKEND="$backend" /guest/job
    ) < /dev/null > /run/output 2>&1 || status=$?
    echo 1 > $delegated/cgroup.kill
    wait
fi
echo
echo "$(cat /guest/report) $status"
sleep 60  # the host ends qemu on reading that
