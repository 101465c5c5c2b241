#!/bin/sh
# PID 1 of a machine (see machine.py). Every mount is private to it.
set -eu
name=$1 boot_id=$2 programs=$3 earlier_boots=$4
shift 4

mount -t proc proc /proc
mount --bind "$boot_id" /proc/sys/kernel/random/boot_id
echo "$name" >/proc/sys/kernel/hostname
# Nomad may kill what now has the PID of an executor from an earlier boot, so each boot counts from another number.
echo $((earlier_boots * 50000 % $(cat /proc/sys/kernel/pid_max) + 100)) >/proc/sys/kernel/ns_last_pid

# A new sysfs shows this machine's interfaces, and new cgroup mounts show its part of each hierarchy.
umount --lazy /sys
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
for hierarchy; do
    folder=/sys/fs/cgroup/${hierarchy#name=}
    mkdir "$folder"
    case $hierarchy in
    name=*) mount -t cgroup -o "none,$hierarchy" cgroup "$folder" ;;
    *) mount -t cgroup -o "$hierarchy" cgroup "$folder" ;;
    esac
done

mount -t overlay -o "lowerdir=$programs:/usr" overlay /usr
mount -t tmpfs -o mode=755 run /run
# Docker and the CNI plugins write to these.
for folder in /etc /opt /var/lib; do
    mkdir -p "/run/upper$folder" "/run/work$folder"
    mount -t overlay -o "lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder" overlay "$folder"
done
rm -rf /etc/docker /var/lib/cni
mount --make-rshared /

echo up
exec tini -- sleep infinity
