# E2B's COPY, given a source, a destination, an owner and a mode. The archive has what matched the source.
set -e
mkdir /.space-copy
tar -xof /.space-copy.tar -C /.space-copy
[ -z "$3" ] || chown -Rh -- "$3" /.space-copy
[ -z "$4" ] || chmod -R -- "$4" /.space-copy
case $2 in /*) to=$2 ;; *) to=$PWD/$2 ;; esac
from=/.space-copy/$1
# A pattern stands for all that is below its fixed directories.
[ -e "$from" ] || [ -h "$from" ] || { from=${from%%[*?[{]*}; from=${from%/*}; }
if [ -d "$from" ]; then
    [ -d "$to" ] || { mkdir -p "$to" && chown -- "${3:-0}" "$to"; }
    find "$from/" -mindepth 1 -maxdepth 1 -exec sh -ec 'cp -a "$@" "$0"' "$to" {} +
else
    mkdir -p "${to%/*}/"
    cp -a "$from" "$to"
fi
rm -r /.space-copy /.space-copy.tar
