# What the host can ask for.

# The host makes one such call at a time, so a mark that is left is of one that was killed.
begin() {
    sign
    [ ! -e .git/space-busy ] || rm -f .git/index.lock .git/HEAD.lock ".git/refs/heads/$branch.lock"
    : > .git/space-busy
    trap 'rm .git/space-busy' EXIT
    mend
    [ ! -e .git/rebase-merge ] && [ ! -e .git/rebase-apply ] ||
        refuse 'a rebase is under way' 'continue it, or abort it'
}

# Sets `head`, `head_tree`, `tree` with all the files, `others` and `unread`. The index stays as it is.
read_work() {
    sign
    mend
    export GIT_INDEX_FILE=/workspace/.git/space-index.$$
    trap 'rm -f "$GIT_INDEX_FILE"' EXIT
    # After a crash, a process of the same id may have left them.
    rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
    [ ! -e .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"
    distrust_index
    stage
    read_head
    tree=$(git write-tree)
    inner=$(nested_branches)
    others=$(other_branches; [ -z "$inner" ] || printf '%s\n' "$inner" | sort -u)
}

case $verb in
make)
    # ARGUMENT is the branch to begin from, and standard input has a line that says what is checked
    # out, and then the paths that were included.
    read -r wanted
    if present=$(git config space.checkout); then
        # On another host, a plain workspace stands in for one that was taken from a directory.
        [ "$present" = "$wanted" ] || [ "${present%, taken as *}" = "$wanted" ] ||
            refuse 'the sandbox has another checkout already' "$present"
        exit
    fi
    (unset GIT_DIR GIT_WORK_TREE; git init --quiet)
    sync_objects
    cat > .git/space-included
    git config --remove-section remote.origin 2> /dev/null || :
    git remote add origin $url
    git fetch --quiet --update-shallow origin
    git checkout --quiet --force --no-track -B "$branch" "refs/remotes/origin/$argument"
    git config "branch.$branch.remote" origin
    git config "branch.$branch.merge" "refs/heads/$branch"
    git config space.checkout "$wanted"
    : > .git/space-applied
    sync_files
    echo "$boot $crash" > .git/space-boot
    git config pull.rebase false
    git config core.untrackedCache true
    git config user.name > /dev/null || git config user.name "$author"
    git config user.email > /dev/null || git config user.email space@localhost
    ;;
submit)
    # Prints the commit. Standard input is its message.
    begin
    refuse_torn_files
    [ -z "$(git ls-files --unmerged)" ] || refuse 'these still have conflict markers' "$(
        git diff -z --name-only --diff-filter=U | xargs -0 -r grep -ls '^<<<<<<< ' --)"
    stage
    refuse 'not all files can be read' "$unread"
    if [ -e .git/MERGE_HEAD ] || [ -e .git/CHERRY_PICK_HEAD ]; then
        git commit --quiet --no-gpg-sign --allow-empty --file=- >&2
    fi
    # Unlike `git commit`, this does not look at every file a second time.
    read_head
    work=$head tree=$(git write-tree)
    if [ "$tree" != "$head_tree" ]; then
        work=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} "$tree")
        git update-ref -m submit HEAD "$work" "$head"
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
    refuse_torn_files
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
    # Prints what stands for this state, and saves it unless that is ARGUMENT. Then prints the marks.
    # A checkout of the first release has none. It prints `unmarked` if it has made the commit that
    # standard input names, which is what the host last applied.
    read_work
    work=$head updates=
    state=$head:$tree:$([ -z "$others" ] || echo "$others" | git hash-object --stdin)
    if [ "$state" != "$argument" ]; then
        [ "$tree" = "$head_tree" ] ||
            work=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} -m 'Work in progress' "$tree")
        if [ -n "$others" ] || [ -e .git/space-has-branches ]; then
            : > .git/space-has-branches
            parents=$(echo "$others" | sed -n 's/^\([0-9a-f]*\) .*/-p \1/p' | sort -u)
            updates=$(printf 'Other branches and stashes\n\n%s\n' "$others" |
                git commit-tree --no-gpg-sign $parents "$tree"):refs/saved-branches
        fi
        sync_files
        git push --quiet --no-verify $url "$work:refs/saved" $updates
    fi
    refuse 'the rest is saved, but not all files can be read' "$unread"
    echo "$state"
    if [ -e .git/space-applied ]; then
        head -n 2 .git/space-applied
    elif read -r applied && git cat-file -e "$applied" 2> /dev/null; then
        echo unmarked
    fi
    ;;
detached)
    # ARGUMENT is the workspace that the checkout came from, and can no longer reach. Fails if there is
    # work that this workspace lacked.
    read_work
    refuse "its checkout of $argument was imported with no workspace, and has" "$({
        git diff-tree -r --name-only "${head_tree:-$(git hash-object -t tree /dev/null)}" "$tree"
        [ -z "$head" ] || git log --format='the commit %h %s' "$head" --not $(sh -c "$outside_remotes") --
        [ -z "$others" ] || printf '%s\n' "$others" | cut -d ' ' -f 2-
        [ -z "$unread" ] || printf '%s\n' "$unread"
    } 2>&1)"
    ;;
deleted)
    # ARGUMENT is the commit that the directory was taken as, and standard input has the files that an
    # apply would delete. Prints those that are still here, and only ignored now.
    case $(git config space.checkout) in
    *", taken as $argument") ;;
    '') refuse 'this is not the checkout that was made, and it lacks' "$(tr '\0' '\n')" ;;
    *) refuse 'the sandbox has another checkout now' "$(git config space.checkout)" ;;
    esac
    git symbolic-ref --quiet HEAD > /dev/null || git merge-base --is-ancestor "$argument" HEAD ||
        refuse "the sandbox's HEAD is detached, and lacks commits that an apply would undo in your files" \
            'check a branch out there'
    xargs -0 -r sh -c 'for it; do
        [ -f "$it" ] || [ -L "$it" ] || continue
        above=./$it
        while above=${above%/*} && [ "$above" != . ]; do [ ! -L "$above" ] || continue 2; done
        printf "%s\0" "$it"
    done' -
    ;;
alone)
    # Fails if another process could write to the checkout. Process 2 is the parent of the kernel's threads.
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in 1 | 2 | $$) continue ;; esac
        read -r fields 2> /dev/null < "$process/stat" || exit 1
        set -- ${fields##*) }
        [ "$1" = Z ] || [ "$2" = 2 ] || exit 1
    done
    ;;
torn)
    # The host also does this as a guest boots after a crash, before anything can change its files.
    sign
    mend
    refuse_torn_files
    ;;
mark)
    # Standard input has the mark of the apply that begins, and that of the last which succeeded.
    cat > .git/space-applied.new
    mv .git/space-applied.new .git/space-applied
    ;;
esac
