# What the host has a guest do with its checkout: VERB BRANCH AUTHOR [ARGUMENT].
# The status is 3 if files are in the way, and they are then named on standard error.
set -e
verb=$1 branch=$2 author=$3 argument=$4
url=git://space.internal/workspace theirs=refs/remotes/origin/$branch
command -v git > /dev/null || { echo 'the image has no git' >&2; exit 1; }
cd /workspace
export GIT_DIR=/workspace/.git GIT_WORK_TREE=/workspace
export GIT_CONFIG_PARAMETERS="'core.hooksPath=/dev/null'"
unset GIT_INDEX_FILE

sign() {
    export GIT_AUTHOR_NAME="$author" GIT_AUTHOR_EMAIL=space@localhost
    export GIT_COMMITTER_NAME="$author" GIT_COMMITTER_EMAIL=space@localhost
}

refuse() {
    [ -z "$2" ] || { printf '%s:\n%s\n' "$1" "$2" >&2; exit 3; }
}

# The host makes one such call at a time, so a mark that is left is of one that was killed.
begin() {
    sign
    [ ! -e .git/space-busy ] || rm -f .git/index.lock .git/HEAD.lock ".git/refs/heads/$branch.lock"
    : > .git/space-busy
    trap 'rm .git/space-busy' EXIT
    [ ! -e .git/rebase-merge ] && [ ! -e .git/rebase-apply ] ||
        refuse 'a rebase is under way' 'continue it, or abort it'
}

# Prints HEAD and its tree.
tip() {
    git rev-parse HEAD 'HEAD^{tree}'
}

case $verb in
make)
    # ARGUMENT is the branch to begin from, and standard input says what is checked out.
    read -r wanted
    if present=$(git config space.checkout); then
        [ "$present" = "$wanted" ] || refuse 'the sandbox has another checkout already' "$present"
        exit
    fi
    (unset GIT_DIR GIT_WORK_TREE; git init --quiet)
    git config --remove-section remote.origin 2> /dev/null || :
    git remote add origin $url
    git fetch --quiet --update-shallow origin
    git checkout --quiet --force --no-track -B "$branch" "refs/remotes/origin/$argument"
    git config "branch.$branch.remote" origin
    git config "branch.$branch.merge" "refs/heads/$branch"
    git config space.checkout "$wanted"
    git config pull.rebase false
    git config core.untrackedCache true
    git config user.name > /dev/null || git config user.name "$author"
    git config user.email > /dev/null || git config user.email space@localhost
    ;;
submit)
    # Prints the commit. Standard input is its message.
    begin
    [ -z "$(git ls-files --unmerged)" ] || refuse 'these still have conflict markers' "$(
        git diff -z --name-only --diff-filter=U | xargs -0 -r grep -ls '^<<<<<<< ' --)"
    git add --all
    if [ -e .git/MERGE_HEAD ] || [ -e .git/CHERRY_PICK_HEAD ]; then
        git commit --quiet --no-gpg-sign --allow-empty --file=- >&2
    fi
    # Unlike `git commit`, this does not look at every file a second time.
    set -- $(tip) "$(git write-tree)"
    work=$1
    if [ "$2" != "$3" ]; then
        work=$(git commit-tree --no-gpg-sign -p "$1" "$3")
        git update-ref -m submit HEAD "$work" "$1"
    fi
    echo "$work"
    git push --quiet --no-verify origin "$work:refs/heads/$branch"
    ;;
follow)
    # ARGUMENT is a commit of the branch that has the same files as HEAD.
    git fetch --quiet origin
    git reset --quiet --soft "$argument"
    ;;
sync)
    # Prints the branch's head, and then each path that conflicts.
    begin
    [ ! -e .git/MERGE_HEAD ] || refuse 'a merge is under way' 'resolve it, and submit'
    git fetch --quiet --prune origin
    git rev-parse --quiet --verify "$theirs" || { git rev-parse HEAD; exit; }
    # Git would write over an ignored file.
    refuse 'these files are not tracked here, and the branch has others of their names' "$(
        {
            git diff -z --name-only --no-renames --diff-filter=A "HEAD...$theirs"
            git ls-tree -r -d -z --name-only "$theirs" | xargs -0 -r sh -c 'for it; do
                if [ -L "$it" ] || [ -f "$it" ]; then printf "%s\0" "$it"; fi; done' -
        } | xargs -0 -r git --literal-pathspecs ls-files --others --)"
    merge() {
        git merge --quiet --ff --no-edit --no-gpg-sign \
            --no-overwrite-ignore "$theirs" >&2 || [ -e .git/MERGE_HEAD ]
    }
    if ! merge 2> /dev/null; then
        git diff --quiet HEAD ||
            git commit --quiet --no-gpg-sign -am 'Work in progress' >&2
        merge
    fi
    git diff -z --name-only --diff-filter=U
    ;;
save)
    # Prints what stands for this state, and saves it unless that is ARGUMENT.
    sign
    export GIT_INDEX_FILE=/workspace/.git/space-index.$$
    trap 'rm -f "$GIT_INDEX_FILE"' EXIT
    [ ! -e .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"
    # A file that cannot be read, or a repository within, must not keep the rest from being saved.
    git add --all --ignore-errors || [ $? = 1 ]
    set -- $(tip) "$(git write-tree)"
    work=$1
    echo "$1:$3"
    [ "$1:$3" != "$argument" ] || exit 0
    [ "$2" = "$3" ] || work=$(git commit-tree --no-gpg-sign -p "$1" -m 'Work in progress' "$3")
    git push --quiet --no-verify $url "$work:refs/saved"
    ;;
esac
