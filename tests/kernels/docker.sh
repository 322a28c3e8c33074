# For init.sh: start Debian's Docker, and run the job in a container as root, and as a user with no capability.
# The image is nearly empty and the programs come by read-only volumes, since importing them would take minutes.
cp -rsn /guest/docker/usr /guest/docker/etc /
ldconfig
mount -t securityfs securityfs /sys/kernel/security
dockerd --iptables=false --bridge=none --data-root=/guest/docker-data > /run/dockerd.log 2>&1 &
daemon=$!
until docker version > /dev/null 2>&1; do
    kill -0 $daemon || { cat /run/dockerd.log; exit 1; }
    sleep 1
done
docker info --format 'Docker {{.ServerVersion}} on {{.Driver}}, with {{.SecurityOptions}}'

mkdir -p /run/image/root /run/image/home/tester /run/image/var
mkdir -m 1777 /run/image/tmp /run/image/var/tmp
chown tester /run/image/home/tester
tar -c -C /run/image . -C / bin lib lib64 sbin etc | docker import - stock > /dev/null

for user in '' '--user 1000:1000 --cap-drop ALL --security-opt no-new-privileges --env HOME=/home/tester'; do
    echo "docker run ${user:-as root}"
    docker run --rm $user --workdir /guest/checkout \
        $(for path in /usr /guest/venv /guest/checkout /guest/job; do echo "--volume $path:$path:ro"; done) \
        --env LANG=C.UTF-8 --env PATH=/guest/venv/bin:/usr/bin:/bin --env CHIO_BIN=/guest/venv/bin \
        --env CHIO_TEST_CONTAINER=1 --env 'PYTEST_ADDOPTS=-p no:cacheprovider' \
        stock /guest/job < /dev/null || status=$?
done
