# Keeps the repository whole through a crash, and finds the files that one may have torn.

# Has Git sync each object that it writes, as a crash would leave it empty. `core.fsyncMethod=batch`
# would not do: it relies on `sync_file_range`, which has no effect on overlayfs.
sync_objects() {
    ! grep -qi fsync .git/config || return 0
    case $(git version) in
    'git version 2.'[0-9].* | 'git version 2.'[12][0-9].* | 'git version 2.3'[0-5].*)
        git config core.fsyncObjectFiles true ;;
    *) git config core.fsync added,reference ;;
    esac
}

is_whole() { git rev-list --quiet --objects "$@" -- 2> /dev/null; }

is_from_before_boot() { [ "$(stat -c %Y "$1")" -le "$booted" ]; }

# Git syncs the new value of a branch in a lock file, but not the rename that follows. This finishes
# the rename where it adds commits, and deletes the locks that a crash has left.
finish_updates() {
    find .git -path .git/objects -prune -o -type f -name '*.lock' -print | while read -r lock; do
        is_from_before_boot "$lock" || continue
        ref=${lock#.git/} id=$(head -c 64 "$lock" | tr -cd 0-9a-f)
        ref=${ref%.lock}
        rm "$lock"
        case $ref in refs/heads/?*) [ -n "$id" ] && is_whole "$id" || continue ;; *) continue ;; esac
        if ! old=$(git rev-parse --quiet --verify "$ref") || git merge-base --is-ancestor "$old" "$id"
        then echo "$ref $id"
        elif ! git merge-base --is-ancestor "$id" "$old"; then echo "$ref-before-crash-$booted $id"
        fi
    done > .git/space-updates
    while read -r ref id; do
        git update-ref -m 'a crash interrupted this' "$ref" "$id"
    done < .git/space-updates
    rm .git/space-updates
}

# Takes a whole commit, and a branch whose later commits are damaged. Prints a commit on top of the
# first that has all the files of the second which can still be read.
readable_rest() (
    export GIT_INDEX_FILE=/workspace/.git/space-mending.$$
    trap 'rm -f "$GIT_INDEX_FILE"' EXIT
    for tip in $(cat ".git/$2"; cut -d ' ' -f 2 ".git/logs/$2" | tac) "$1"; do
        ! git cat-file -e "$tip^{tree}" 2> /dev/null || break
    done
    git read-tree "$1"
    git diff-tree -r --raw --no-renames "$1" "$tip" | while read -r _ mode _ id _ path; do
        [ "$mode" != 000000 ] && ! git cat-file -e "$id" || printf '%s %s\t%s\n' "$mode" "$id" "$path"
    done 2> /dev/null | git update-index --index-info
    tree=$(git write-tree)
    [ "$tree" != "$(git rev-parse "$1^{tree}")" ] || { echo "$1"; exit; }
    git commit-tree --no-gpg-sign -p "$1" -m 'What a crash left of later commits' "$tree"
)

# Deletes the objects that a crash has damaged, which Git would never write again. Most come back from
# the files or the workspace. A branch that still lacks one goes back to its last whole commit. The
# files of the current branch stay as they are, and those of another get a commit.
mend_objects() {
    # From the empty tree, it reads each loose object and walks no history.
    git fsck --no-full --no-dangling --no-reflogs "$(git hash-object -t tree /dev/null)" 2>&1 |
        sed -n 's/.*object corrupt or missing: //p' >> .git/space-damaged
    if [ -s .git/space-damaged ]; then
        xargs rm -f < .git/space-damaged
        (
            export GIT_INDEX_FILE=/workspace/.git/space-mending.$$
            cp -p .git/index "$GIT_INDEX_FILE" && git add --update && git add --renormalize . &&
                git write-tree || :
            rm -f "$GIT_INDEX_FILE"
        ) > /dev/null 2>&1
        for ref in $(cd .git; find refs/remotes -type f ! -name '*.lock' 2> /dev/null); do
            is_whole "$ref" || git update-ref --no-deref -d "$ref" || :
        done
        current=$(git symbolic-ref --quiet HEAD) || :
        for ref in $(cd .git; find refs/heads -type f ! -name '*.lock') HEAD; do
            ! is_whole "$ref" || continue
            for id in $(cut -d ' ' -f 1 ".git/logs/$ref" 2> /dev/null | tac); do
                is_whole "$id" || continue
                [ "$ref" = HEAD ] || [ "$ref" = "$current" ] || id=$(readable_rest "$id" "$ref")
                git update-ref -m 'a crash damaged later commits' "$ref" "$id" || :
                break
            done
        done
        git fetch --quiet origin 2> /dev/null || :
    fi
    rm -f .git/space-damaged
}

# Takes a prefix and paths below it. Prints the regular files, with those of nested repositories.
regular_files='for it; do
    it=$0$it
    if [ -L "./$it" ]; then continue
    elif [ -e "./$it/.git" ]; then
        (unset GIT_DIR GIT_WORK_TREE; git -C "./$it" ls-files -zco --exclude-standard) |
            xargs -0 -r sh -c "$regular_files" "${it%/}/"
    elif [ -f "./$it" ]; then printf "%s\0" "$it"
    fi
done'

# Prints each regular file that a save carries.
carried_files() {
    export regular_files
    {
        git ls-files -zco --exclude-standard
        [ ! -s .git/space-included ] ||
            xargs -0 git --literal-pathspecs ls-files -zo -- < .git/space-included
    } | xargs -0 -r sh -c "$regular_files" ''
}

# Takes files. Prints those that were written after the last sync. It goes by the time of the
# inode's change, as `tar` and `cp -p` give a new file any time of modification.
unsynced_files='export TZ=UTC
synced=$(stat -c %y .git/space-synced) || synced=
times=$(stat -c %z -- "$@") || times=$(for it; do stat -c %z -- "$it" || echo 9; done)
echo "$times" | while read -r changed; do
    [ "$changed" \< "$synced" ] || printf "%s\0" "$1"
    shift
done'

# Prints the files that a crash may have torn. No content shows that a file was not cut short, so that
# is each unsynced one, unless it is as it was committed.
find_torn() (
    carried_files | xargs -0 -r sh -c "$unsynced_files" - > .git/space-unsynced
    export GIT_INDEX_FILE=/workspace/.git/space-mending.$$
    rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
    git update-index --add --info-only -z --stdin < .git/space-unsynced &&
        git diff-index --cached -z --name-only --diff-filter=d HEAD -- || cat .git/space-unsynced
    rm -f "$GIT_INDEX_FILE" .git/space-unsynced
)

# Reads files. Prints the size and the time of each, by which it is known when it has moved, and
# then what the argument asks of `stat`.
describe() { TZ=UTC xargs -0 -r stat -c "|%s %y|$1" -- || :; }

# Runs Git on an index of the torn files, by which one is known when Git has written it out again.
with_torn_index() { GIT_INDEX_FILE=/workspace/.git/space-torn-index git -c core.quotePath=false "$@"; }

note_torn_files() {
    [ -s .git/space-torn ] || rm -f .git/space-torn-index
    find_torn > .git/space-torn-paths
    describe < .git/space-torn-paths >> .git/space-torn
    with_torn_index update-index --add --replace --info-only -z --stdin < .git/space-torn-paths || :
    rm .git/space-torn-paths
}

# Fails if a file that a crash may have torn is still unchanged.
refuse_torn_files() {
    [ -s .git/space-torn ] || return 0
    refuse 'a crash may have cut these files short or damaged them, so correct those that are wrong,'\
' and accept the rest with `rm /workspace/.git/space-torn`' "$({
        carried_files | describe %n | grep -aFf .git/space-torn | cut -d '|' -f 3-
        with_torn_index ls-files --cached --modified | uniq -u
    } | sort -u)"
    [ -e .git/refs/stash ] || rm -f .git/space-torn .git/space-torn-index
}

# Git does not sync its reflogs, which alone lead to a stash, or to a commit that was left on a
# detached HEAD. This gives a ref to each commit since the last sync that nothing leads to.
keep_unlogged_commits() {
    new=$(cd .git/objects; find ?? -type f -newer ../space-synced | tr -d / |
        git cat-file --batch-check | sed -n 's/ commit .*//p')
    whole=$(for id in $new; do ! is_whole "$id" --not --branches || echo "$id"; done)
    [ -n "$whole" ] || return 0
    # A save makes commits that have no ref, with these subjects or with a time of 1.
    lost=$(git rev-list --max-age=2 --invert-grep --grep='^Work in progress$' \
        --grep='^Other branches and stashes$' $whole --not --exclude=refs/stash --all --reflog) ||
        lost=$whole
    [ -z "$lost" ] || for id in $(git merge-base --independent $lost); do
        git update-ref "refs/recovered/$id" "$id"
    done
}

# Syncs all files, and notes that none which is older can be torn.
# Another script may be doing so too, such as one whose runtime has died.
sync_files() {
    : > .git/space-syncing.$$
    sync -f .git
    mv .git/space-syncing.$$ .git/space-synced
}

# Once after each boot, repairs what a crash has done to the repository, and notes what it may have
# done to the files.
mend() {
    read -r checked checked_crash 2> /dev/null < .git/space-boot || checked=
    [ "$checked" != "$boot" ] && [ -e .git/config ] || return 0
    booted=$(sed -n 's/^btime //p' /proc/stat)
    finish_updates
    [ "$crash" = "$checked_crash" ] || note_torn_files 2> /dev/null
    sync_objects
    mend_objects
    [ "$crash" = "$checked_crash" ] || keep_unlogged_commits 2> /dev/null
    sync_files
    echo "$boot $crash" > .git/space-boot
}
