#!/bin/sh
# PID 1 of a test machine (see systemd.py). Every mount is private to it, and every write lands on its disk.
set -eu
disk=$1 cgroup_type=$2 checkout=$3 libraries=$4 interpreter=$5
mount --make-rprivate /

# First, as /opt or /var may hold what is mounted from.
mount -t tmpfs -o mode=755 run /run
mkdir -p /run/test/checkout /run/test/libraries /run/test/interpreter /run/test/disk /run/systemd/system /run/manager
mount --bind -o ro "$checkout" /run/test/checkout
mount --bind -o ro "$libraries" /run/test/libraries
mount --bind -o ro "$interpreter" /run/test/interpreter
mount --bind "$disk" /run/test/disk
disk=/run/test/disk

# The product may be installed on the host. A layer between the host's folders and the disk hides that installation.
mask=/run/test/mask name=consul-reconciler
mkdir -p $mask/etc $mask/opt $mask/usr $mask/var/lib/dpkg
for path in /etc/$name /etc/sysusers.d/$name.conf /opt/$name /usr/bin/$name /var/lib/$name /var/lib/dpkg/info/$name.*; do
    if [ -e "$path" ] || [ -L "$path" ]; then
        mkdir -p "$mask${path%/*}"
        mknod "$mask$path" c 0 0 # A whiteout.
    fi
done
for file in /etc/passwd /etc/group /etc/shadow /etc/gshadow /var/lib/dpkg/status; do
    if grep -qsE "^($name:|Package: $name\$)" $file; then
        cp -p $file $mask$file
        sed -i "/^$name:/d; /^Package: $name\$/,/^\$/d" $mask$file
    fi
done

for folder in etc opt usr var/lib; do
    mkdir -p "$disk/$folder" "$disk/work/$folder"
    mount -t overlay -o "lowerdir=$mask/$folder:/$folder,upperdir=$disk/$folder,workdir=$disk/work/$folder" overlay "/$folder"
done
mount --bind "$disk/units" /etc/systemd/system
mount --bind "$disk/log" /var/log
mount --bind "$disk/boot_id" /proc/sys/kernel/random/boot_id

if [ "$cgroup_type" = unified ]; then
    umount -R /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
    mkdir /sys/fs/cgroup/systemd
    mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
fi

# Plain `systemctl` reaches the manager, and so do hardened units. There is no D-Bus, as late in a shutdown.
ln -s /run/manager/systemd/private /run/systemd/private
ln -s /run/manager/systemd/inaccessible /run/systemd/inaccessible
# A user manager puts StateDirectory= under one of the last two, depending on its version.
export XDG_RUNTIME_DIR=/run/manager XDG_CONFIG_HOME=/var/lib XDG_STATE_HOME=/var/lib
export SYSTEMD_UNIT_PATH=/etc/systemd/system:$disk/base SYSTEMD_GENERATOR_PATH=/nonexistent
export SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nonexistent
/lib/systemd/systemd --user --log-target=console
