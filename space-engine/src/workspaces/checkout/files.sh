# Gathers the files of the checkout into an index.

# Sets `head` and `head_tree`, which are empty on a branch that has no commit yet.
read_head() {
    set -- $(git rev-parse HEAD 'HEAD^{tree}' -- 2> /dev/null || echo unborn)
    case $* in
    *unborn) head= head_tree= ;;
    *) head=$1 head_tree=$2 ;;
    esac
}

# Takes links to commits, as `ls-files --stage` lists them, and untracked repositories. Has Git enter
# each that has work which exists nowhere else, and prints its path.
enter='for it; do
    case $it in
    "160000 "*) it=${it#*"	"} ;;
    [0-7][0-7][0-7][0-7][0-7][0-7]" "*"	"*) continue ;;
    */) it=${it%/} ;;
    *) continue ;;
    esac
    [ -n "$(ls -A "./$it")" ] || continue
    if git config -zf .gitmodules --get-regexp "\.path$" | tr "\0" "\n" | grep -qxFe "$it"; then
        known=$(git rev-parse --quiet --verify "$theirs:$it") || :
        if [ -e "$it/.git" ] && own=$(unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE; cd "./$it" &&
            git status --porcelain && git rev-list --ignore-missing -1 HEAD --not --remotes $known)
        then
            [ -n "$own" ] || continue
        fi
        [ "$verb" != submit ] || { printf "%s\n" "$it" >> .git/space-submodules; continue; }
    fi
    git update-index --force-remove -- "$it"
    git update-index --add --cacheinfo 100644 "$(git hash-object -w /dev/null)" "$it/.space-placeholder"
    # What it tracks is work, whatever the checkout around it ignores.
    [ ! -e "$it/.git" ] || (unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE; git -C "./$it" ls-files -z) |
        git -C "./$it" update-index --add --remove -z --stdin >&2 || :
    printf "%s\n" "$it"
done'

# Sets `unread` to what Git says of the files that it cannot read.
add_all() {
    said=$(git add --all --ignore-errors 2>&1) && status=0 || status=$?
    [ $status -le 1 ] || { printf '%s\n' "$said" >&2; exit 1; }
    case $status:$(printf '%s\n' "$said" | grep -v 'unable to access') in
    1:* | *'could not open directory'* | *'Permission denied'*) unread=$said ;;
    *) unread= ;;
    esac
}

# Adds all files to the index. Git takes a repository within the checkout for a link to a commit,
# unless a file in it is tracked. So each gets a placeholder, which adding all drops again, and is
# listed in `nested`.
add_files() {
    # What was asked for is carried, though it is ignored.
    [ ! -s .git/space-included ] || xargs -0 sh -c 'for it; do
        [ ! -e "$it" ] || git --literal-pathspecs add --all --force --ignore-errors -- "$it" || :
    done' - < .git/space-included 2> /dev/null
    add_all
    nested=
    if [ -n "$unread" ] || git ls-files --stage | grep -q '^160000 '; then
        export verb theirs
        rm -f .git/space-submodules
        for depth in $(seq 32); do
            entered=$(git ls-files -z --stage --others --exclude-standard 2> /dev/null |
                xargs -0 -r sh -ec "$enter" -)
            [ -n "$entered" ] || break
            nested=$(printf '%s\n' "$nested" "$entered")
        done
        add_all
        refuse 'these submodules have work that is not pushed to their own repositories' \
            "$([ "$verb" != submit ] || sort -u .git/space-submodules 2> /dev/null)"
    fi
    [ -z "$(ls .git/lfs/objects 2> /dev/null)" ] || [ -n "$unread" ] || git add --renormalize .
}

stage() {
    # The new objects may be thousands, so they are synced together.
    loose=$(ls .git/objects/?? 2> /dev/null | wc -l) parameters=$GIT_CONFIG_PARAMETERS
    GIT_CONFIG_PARAMETERS="$parameters 'core.fsync=-loose-object'"
    ! grep -qi fsyncObjectFiles .git/config ||
        GIT_CONFIG_PARAMETERS="$parameters 'core.fsyncObjectFiles=false'"
    add_files
    GIT_CONFIG_PARAMETERS=$parameters
    [ "$(ls .git/objects/?? 2> /dev/null | wc -l)" = "$loose" ] || sync_files
}

# Has Git look at the files that it was told to take for unchanged.
distrust_index() {
    git ls-files -v | grep -q '^[a-zS]' || return 0
    for flag in --no-assume-unchanged --no-skip-worktree; do
        git ls-files -vz | xargs -0 sh -c 'for it; do
            case $it in [a-zS]*) [ ! -e "${it#? }" ] || printf "%s\0" "${it#? }" ;; esac; done' - |
            git update-index $flag -z --stdin
    done
}
