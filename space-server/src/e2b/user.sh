# Makes the account $1 if the image lacks it, as E2B does. Not every image has a program for that.
set -e
case $1 in *:* | [0-9]*) exit ;; esac
mkdir -p /etc
touch /etc/passwd /etc/group
! cut -d: -f1 /etc/passwd | grep -qxF -- "$1" || exit 0
id=1000 home=/home/$1
while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
printf '%s\n' "$1:x:$id:$id::$home:/bin/sh" >> /etc/passwd
printf '%s\n' "$1:x:$id:" >> /etc/group
mkdir -p "$home"
chown $id:$id "$home"
