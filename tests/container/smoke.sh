#!/bin/sh
# What CI has time for. Root differs only in its capabilities, so it gets the probes that those could pass.
set -e
export CHIO_TEST_ALL=1
chioctl doctor
if [ "$(id -u)" = 0 ]; then
    exec chioctl selftest credentials. paths. processes. neighbours. sockets. view.
fi
exec pytest -n 2 tests/diagnostics/test_selftest.py::test_every_probe_holds tests/container tests/test_completeness.py \
    tests/brokers/files/test_random_operations.py \
    tests/confine/test_tracing.py::test_a_pid_stays_in_use_from_its_check_to_the_end_of_the_call \
    tests/confine/test_dispatcher.py::test_a_worker_names_its_own_processes_and_no_others
