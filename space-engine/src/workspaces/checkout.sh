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

# `space-torn` describes the files that a crash may have torn. This fails if any is still unchanged.
refuse_torn_files() {
    [ -s .git/space-torn ] || return 0
    refuse 'a crash may have cut these files short or damaged them, so check each and write or `touch` it,'\
' or accept all with `rm /workspace/.git/space-torn`' \
        "$(carried_files | describe %n | grep -aFf .git/space-torn | cut -d '|' -f 3- | sort -u)"
    rm -f .git/space-torn
}

# Git does not sync its reflogs, which alone lead to an older stash, or to a commit that was left on a
# detached HEAD. This gives a ref to each commit since the last sync that nothing leads to.
keep_unlogged_commits() {
    new=$(cd .git/objects; find ?? -type f -newer ../space-synced | tr -d / |
        git cat-file --batch-check | sed -n 's/ commit .*//p')
    whole=$(for id in $new; do ! is_whole "$id" --not --branches || echo "$id"; done)
    [ -n "$whole" ] || return 0
    # A save makes commits that have no ref, with these subjects or with a time of 1.
    lost=$(git rev-list --max-age=2 --invert-grep --grep='^Work in progress$' \
        --grep='^Other branches and stashes$' $whole --not --all --reflog) || lost=$whole
    [ -z "$lost" ] || for id in $(git merge-base --independent $lost); do
        git update-ref "refs/recovered/$id" "$id"
    done
}

# Syncs all files, and notes that none which is older can be torn.
sync_files() {
    : > .git/space-syncing
    sync -f .git
    mv .git/space-syncing .git/space-synced
}

# Once after each boot, repairs what a crash has done to the repository, and notes what it may have
# done to the files.
mend() {
    read -r checked checked_crash 2> /dev/null < .git/space-boot || checked=
    [ "$checked" != "$boot" ] && [ -e .git/config ] || return 0
    booted=$(sed -n 's/^btime //p' /proc/stat)
    finish_updates
    [ "$crash" = "$checked_crash" ] || { find_torn | describe; } >> .git/space-torn 2> /dev/null
    sync_objects
    mend_objects
    [ "$crash" = "$checked_crash" ] || keep_unlogged_commits 2> /dev/null
    sync_files
    echo "$boot $crash" > .git/space-boot
}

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

# Takes a worktree. Prints a commit of its index if that has content which neither HEAD nor a file has.
# The same index gives the same one.
only_staged='unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
cd "$1"
list="git diff --name-only --no-renames --ignore-submodules"
staged=$($list --cached --diff-filter=du 2> /dev/null) && [ -n "$staged" ] || exit 0
index=$(git rev-parse --absolute-git-dir)/index
export GIT_INDEX_FILE="$index.space" GIT_AUTHOR_DATE="@1 +0000" GIT_COMMITTER_DATE="@1 +0000"
trap "rm -f \"\$GIT_INDEX_FILE\"" EXIT
rm -f "$GIT_INDEX_FILE.lock"
cp -p "$index" "$GIT_INDEX_FILE"
# An index with conflicts has no tree.
$list -z --diff-filter=U | git update-index -z --force-remove --stdin
{ printf "%s\n" "$staged"; $list; } | sort | uniq -d | grep -q . || exit 0
head=$(git rev-parse --quiet --verify HEAD) || :
! tree=$(git write-tree 2> /dev/null) ||
    echo "$(git commit-tree --no-gpg-sign ${head:+-p "$head"} -m "Staged changes" "$tree") the index"'

# Prints a commit with the text of each annotated tag that was made here, and the name of that tag.
own_tags() (
    export GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000'
    git for-each-ref --format='%(*objecttype) %(refname:strip=2) %(taggeremail)' refs/tags |
        while read -r type name tagger; do
            [ "$type" = commit ] && [ "$tagger" = "<${own:=$(git config user.email)}>" ] || continue
            tag=refs/tags/$name
            id=$(git cat-file tag "$tag" | git commit-tree --no-gpg-sign -p "$tag^{commit}" "$tag^{tree}")
            echo "$id the tag $name"
        done
)

# Prints a commit of the files of each linked worktree, and its path. The same files give the same one.
other_worktrees() {
    [ -d .git/worktrees ] || return 0
    git worktree list --porcelain | sed -n '2,$s/^worktree //p' | while read -r path; do (
        [ -e "$path/.git" ] || exit 0
        unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
        sh -ec "$only_staged" - "$path" | sed 's/$/ of a worktree/'
        cd "$path"
        index=$(git rev-parse --absolute-git-dir)/index
        export GIT_INDEX_FILE="$index.space" GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000'
        rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
        [ ! -e "$index" ] || cp -p "$index" "$GIT_INDEX_FILE"
        git add --all >&2
        read_head
        tree=$(git write-tree)
        [ "$tree" = "$head_tree" ] ||
            head=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} -m 'Work in progress' "$tree")
        echo "$head the worktree $path"
    ); done
}

# Takes Git's options. Prints the arguments for `rev-list` that name the branches of each remote
# outside the sandbox. A remote within it goes when the sandbox does.
outside_remotes='git "$@" config --get-regexp "^remote\..*\.url$" | while read -r key url; do
    case $url in
    file:* | /* | .* | *[/@]localhost[:/]* | localhost:* | *[/@]127.*) ;;
    *:*) key=${key#remote.}; echo "--remotes=${key%.url}" ;;
    esac
done'

# Takes a repository's directory. Prints the commits that were made on a detached HEAD of any of its
# worktrees and then left, so that only a reflog has them. One that was amended or reset away was
# deleted on purpose, and so was one of a deleted branch.
left_commits='unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
for directory in "$1" "$1"/worktrees/*; do
    log=$directory/logs/HEAD
    cat "$directory"/rebase-*/orig-head 2> /dev/null || :
    [ -e "$log" ] || continue
    made= on= before_rebase=
    # After the last entry, or before a gap, HEAD may have gone to a branch with no commit.
    { cat "$log"; echo; } | while read -r old new entry; do
        action=${entry#*"	"}
        case $old:$action in
        "${new:-none}":*) ;;
        "$made:checkout: moving from $made "*) echo "$made" ;;
        # An entry with no action is of `git checkout --recurse-submodules`.
        "$made:$entry") echo "$made" ;;
        "$made":*) ;;
        *) echo "$made" ;;
        esac
        case $action in
        checkout:*) on=${action##* }; [ "$old" = "$new" ] || made= ;;
        clone:* | "$entry") [ "$old" = "$new" ] || made= ;;
        rebase*": checkout "*) before_rebase=$made made= ;;
        rebase*": returning to refs/heads/"*)
            # A rebase that names a branch leaves where HEAD was.
            [ "$on" = "${action#*refs/heads/}" ] || grep -rqs "$before_rebase" "$1/logs/refs/heads" ||
                echo "$before_rebase"
            on=${action#*refs/heads/} before_rebase= made= ;;
        *) [ "$old" = "$new" ] || made=$new ;;
        esac
    done
done | sort -u | grep . | while read -r id; do
    [ -z "$(git --git-dir="$1" --work-tree=. rev-list -1 "$id" --not --branches --tags 2> /dev/null)" ] ||
        git --git-dir="$1" --work-tree=. log -1 --no-show-signature --format="%H a detached HEAD (%s)" "$id" --
done'

# Prints the id and the name of each branch, tag, stash and worktree that is not saved with HEAD.
# A workspace that was taken from a directory may go with its sandbox, so what is pushed to it counts too.
other_branches() {
    remotes=$(sh -c "$outside_remotes")
    case $(git config space.checkout) in
    *', taken as '*) pushed=refs/remotes/origin safe=$(git config space.checkout | sed 's/.* //') ;;
    *) pushed= safe=$remotes ;;
    esac
    worktrees=$(other_worktrees)
    tagged=$(git rev-list --simplify-by-decoration --tags --remotes --not $remotes $head)
    {
        [ -z "$worktrees" ] || echo "$worktrees"
        sh -ec "$only_staged" - .
        own_tags
        sh -ec "$left_commits" - .git | while read -r id name; do
            ! is_whole "$id" --not --branches || echo "$id $name"
        done
        [ -z "$tagged" ] || git log --no-walk --format='%H %D' $tagged
        git for-each-ref --format='%(objectname) %(refname:short)' refs/heads refs/notes refs/recovered \
            refs/stash $pushed
        [ ! -e .git/logs/refs/stash ] || git log --walk-reflogs --format='%H %gd' refs/stash
        cat .git/rebase-*/autostash .git/MERGE_AUTOSTASH 2> /dev/null | sed 's/$/ autostash/'
    } | while read -r id name; do
        [ "$id" = "$head" ] || [ -z "$(git rev-list -1 "$id" --not $safe $head)" ] ||
            echo "$id $name"
    done
}

# Takes directories. For each that is a repository, or a submodule's below `.git/modules`, copies the branches, tags and stashes that only it
# has into the checkout's, and prints their ids and names. Those of a clone come without their
# history, which may be large or cut short. The same ones give the same ids.
copy_nested='unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
export GIT_AUTHOR_DATE="@1 +0000" GIT_COMMITTER_DATE="@1 +0000"
for it; do
    case $it in
    .git/modules/*)
        git_dir=${it%/HEAD}
        it=$(printf %s "${git_dir#.git/modules/}" | sed s,/modules/,/,g)
        [ -d "$git_dir/objects" ] && [ ! -e "./$it/.git" ] || continue ;;
    *) git_dir=./$it/.git; [ -n "$it" ] && [ -e "$git_dir" ] || continue ;;
    esac
    inner() { git --git-dir="$git_dir" --work-tree=. "$@"; }
    common=$(inner rev-parse --git-common-dir 2> /dev/null) && ! [ "$common" -ef .git ] || continue
    known=$(git rev-parse --quiet --verify "$theirs:$it") || :
    remotes=$(sh -c "$outside_remotes" - --git-dir="$git_dir" --work-tree=.)
    elsewhere=$(inner for-each-ref --count=1 refs/remotes; inner rev-parse --is-shallow-repository)
    inner for-each-ref > /dev/null && commits=$(inner log --ignore-missing --simplify-by-decoration \
        --format="%H %D" HEAD --branches --tags --remotes --not $remotes $known --) ||
        { printf "the history of %s cannot be read, so repair or delete it\n" "$it" >&2; exit 255; }
    tips=$(printf "%s\n" "$commits" | grep " ." || :
        inner for-each-ref --format="%(objectname) %(refname:short)" refs/notes
        [ ! -e "./$it/.git" ] || sh -ec "$only_staged" - "./$it"
        sh -ec "$left_commits" - "$common" | while read -r id name; do
            [ -z "$(inner rev-list --ignore-missing -1 "$id" --not HEAD $remotes $known --)" ] || echo "$id $name"
        done
        [ ! -e "$common/logs/refs/stash" ] || inner log --walk-reflogs --format="%H %gd" refs/stash --)
    [ -z "$tips" ] || printf "%s\n" "$tips" | while read -r id name; do
        [ "$elsewhere" = false ] || id=$(inner log -1 --format=%B "$id" -- |
            inner commit-tree --no-gpg-sign "$id^{tree}")
        if ! git rev-list --quiet --objects "$id" --not --all -- 2> /dev/null; then
            echo "$id" | inner pack-objects --quiet --revs --stdout | git unpack-objects -q ||
                { printf "the history of %s cannot be saved\n" "$it" >&2; exit 255; }
        fi
        printf "%s %s of %s\n" "$id" "$name" "$(printf %s "$it" | tr "\n" " ")"
    done
done'

nested_branches() {
    export theirs outside_remotes only_staged left_commits
    {
        git ls-tree -r -d -z --name-only "$tree"
        printf '%s\n' "$nested" | tr '\n' '\0'
        # A submodule that is not checked out still has its repository.
        [ ! -d .git/modules ] || find .git/modules -name objects -prune -o -name HEAD -print0
    } | xargs -0 -r sh -ec "$copy_nested" -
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
