# E2B's COPY, given a pattern, a destination, an owner and a mode. The archive has what matched.
set -e
mkdir /.space-copy
tar -xof /.space-copy.tar -C /.space-copy
[ -z "$3" ] || chown -Rh -- "$3" /.space-copy
[ -z "$4" ] || chmod -R -- "$4" /.space-copy
case $2 in /*) to=$2 ;; *) to=$PWD/$2 ;; esac
case $1 in *[*?[]*) to=$to/ ;; esac
IFS=
for from in /.space-copy/$1; do
    if [ -d "$from" ]; then
        [ -d "$to" ] || { mkdir -p "$to" && chown -- "${3:-0}" "$to"; }
        find "$from/" -mindepth 1 -maxdepth 1 -exec sh -ec 'cp -a "$@" "$0"' "$to" {} +
    else
        mkdir -p "${to%/*}/"
        cp -a "$from" "$to"
    fi
done
rm -r /.space-copy /.space-copy.tar
