# What the host has a guest do with its checkout: VERB BRANCH AUTHOR CRASH [ARGUMENT].
# CRASH stands for the last crash that this disk has had, if it has had any.
# The status is 3 if files are in the way or cannot be carried, and standard error then names them.
set -e
verb=$1 branch=$2 author=$3 crash=$4 argument=$5
url=git://space.internal/workspace theirs=refs/remotes/origin/$branch
command -v git > /dev/null || { echo 'the image has no git' >&2; exit 1; }
cd /workspace
export GIT_DIR=/workspace/.git GIT_WORK_TREE=/workspace LC_ALL=C
# Git LFS would keep the content of a file in the guest, and send a pointer to it.
export GIT_CONFIG_PARAMETERS="'core.hooksPath=/dev/null' 'filter.lfs.required=false' \
'filter.lfs.process=' 'filter.lfs.clean=' 'filter.lfs.smudge='"
read -r boot < /proc/sys/kernel/random/boot_id
unset GIT_INDEX_FILE

sign() {
    export GIT_AUTHOR_NAME="$author" GIT_AUTHOR_EMAIL=space@localhost
    export GIT_COMMITTER_NAME="$author" GIT_COMMITTER_EMAIL=space@localhost
}

# The host shows only the last 4 KiB of a message.
refuse() {
    [ -n "$2" ] || return 0
    count=$(printf '%s\n' "$2" | wc -l)
    { printf '%s:\n' "$1"; printf '%s\n' "$2" | head -n 25 | cut -c -150; } >&2
    [ "$count" -le 25 ] || echo "and $((count - 25)) more" >&2
    exit 3
}
