#!/bin/sh
set -e
chioctl doctor
chioctl selftest
