# Lays out an Android-like root in a private mount namespace, and starts adbd in it.
set -eu
root=$FOLDER/root
mount -t tmpfs tmpfs "$root"
cd "$root"
mkdir -p bin system/bin vendor/lib64/hw data/local/tmp state proc sys dev/pts tmp etc usr

# The host's libraries and Python are there for the stand-in runner, and are not on PATH.
mount --rbind /usr usr
mount --rbind /sys sys
# This computer's own speed limits are not the phone's.
[ ! -d sys/devices/system/cpu/cpufreq ] || mount -t tmpfs tmpfs sys/devices/system/cpu/cpufreq
ln -s usr/lib lib
ln -s usr/lib64 lib64
cp /etc/ld.so.cache /etc/passwd etc/
echo "$SHARED" | while read -r folder; do
  mkdir -p "./$folder"
  mount --rbind "$folder" "./$folder"
done
mount --bind "$FOLDER/state" state
if [ -n "$DISK_BYTES" ]; then
  mount -t tmpfs -o "size=$DISK_BYTES" tmpfs data/local/tmp
else
  mount --bind "$FOLDER/data" data/local/tmp
fi
mount -t proc proc proc
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
for device in null zero urandom; do
  touch "dev/$device"
  mount --bind "/dev/$device" "dev/$device"
done

cp -L "$MKSH" system/bin/sh
ln -s /system/bin/sh bin/sh
cp -L "$TOYBOX" system/bin/toybox
for tool in $("$TOYBOX"); do [ -e "system/bin/$tool" ] || ln -s toybox "system/bin/$tool"; done
cp --remove-destination "$STAND_INS"/bin/* system/bin/
cp -L /usr/lib/*-linux-gnu/ld-linux-*.so.[12] system/bin/linker64
echo driver >vendor/lib64/hw/vulkan.mali.so
echo loader >system/libvulkan.so

libraries=$(dirname "$(find "$ADBD_ROOT" -name 'libbase.so.0')")
adbd=$(find "$ADBD_ROOT" -type f -name adbd -perm -u+x)
exec "$PYTHON" "$STAND_INS/no-vsock" /usr/bin/env -i PATH=/system/bin HOME=/tmp OMP_NUM_THREADS=1 \
  "ADBD_PORT=$ADBD_PORT" "LD_LIBRARY_PATH=$libraries" /usr/sbin/chroot "$root" "$adbd"
