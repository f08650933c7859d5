# Finds the commits that are not in the history of HEAD, and that only this sandbox has.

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

# Takes a repository. Prints a commit of the files of each linked worktree, and its path. The same
# files give the same one.
other_worktrees='unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
git -C "$1" worktree list --porcelain | sed -n "2,\$s/^worktree //p" | while read -r path; do (
    [ -e "$path/.git" ] || exit 0
    sh -ec "$only_staged" - "$path" | sed "s/\$/ of a worktree/"
    cd "$path"
    index=$(git rev-parse --absolute-git-dir)/index
    export GIT_INDEX_FILE="$index.space" GIT_AUTHOR_DATE="@1 +0000" GIT_COMMITTER_DATE="@1 +0000"
    rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
    [ ! -e "$index" ] || cp -p "$index" "$GIT_INDEX_FILE"
    git add --all >&2
    head=$(git rev-parse --quiet --verify HEAD) || :
    tree=$(git write-tree)
    [ "$tree" = "$(git rev-parse --quiet --verify "HEAD^{tree}")" ] ||
        head=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} -m "Work in progress" "$tree")
    echo "$head the worktree $path"
); done'

# Takes Git's options. Prints the arguments for `rev-list` that name the branches of each remote
# outside the sandbox. A remote within it goes when the sandbox does.
outside_remotes='git "$@" config --get-regexp "^remote\..*\.url$" | while read -r key url; do
    case $url in
    file:* | /* | .* | *[/@]localhost[:/]* | localhost:* | *[/@]127.*) ;;
    *:*) key=${key#remote.}; echo "--remotes=${key%.url}" ;;
    esac
done'

# Takes a repository's directory. Prints the commits that were made on a detached HEAD of any of its
# worktrees and then left, so that only a reflog has them, and those that wait for a rebase or a merge.
# One that was amended or reset away was deleted on purpose, and so was one of a deleted branch.
left_commits='unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
branch_logs=$1/logs/refs/heads
unless_on_branch() { grep -rqs "$1" "$branch_logs" || echo "$1"; }
for directory in "$1" "$1"/worktrees/*; do
    log=$directory/logs/HEAD
    cat "$directory"/rebase-*/orig-head "$directory"/rebase-*/autostash \
        "$directory/MERGE_AUTOSTASH" 2> /dev/null || :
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
        clone:* | "${entry:-none}") [ "$old" = "$new" ] || made= ;;
        # A rebase that names a branch leaves where HEAD was. This one has found it up to date.
        "rebase: checkout "*) unless_on_branch "$made"; on=${action##* } made= ;;
        rebase*": checkout "*) before_rebase=$made made= ;;
        rebase*": returning to refs/heads/"*)
            [ "$on" = "${action#*refs/heads/}" ] || unless_on_branch "$before_rebase"
            on=${action#*refs/heads/} before_rebase= made= ;;
        "") [ ! -e "$directory/rebase-merge" ] && [ ! -e "$directory/rebase-apply" ] || echo "$before_rebase" ;;
        *) [ "$old" = "$new" ] || made=$new ;;
        esac
    done
done | sort -u | grep . | while read -r id; do
    [ -z "$(git --git-dir="$1" --work-tree=. rev-list -1 "$id" --not --branches --tags 2> /dev/null)" ] ||
        git --git-dir="$1" --work-tree=. log -1 --no-show-signature --format="%H on no branch: %s" "$id" --
done'

# Prints the id and the name of each branch, tag, stash and worktree that is not saved with HEAD.
# A workspace that was taken from a directory may go with its sandbox, so what is pushed to it counts too.
other_branches() {
    remotes=$(sh -c "$outside_remotes")
    case $(git config space.checkout) in
    *', taken as '*) pushed=refs/remotes/origin safe=$(git config space.checkout | sed 's/.* //') ;;
    *) pushed= safe=$remotes ;;
    esac
    export only_staged
    worktrees=$([ ! -d .git/worktrees ] || sh -ec "$other_worktrees" - .)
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
        {
            [ ! -d "$common/worktrees" ] || [ ! -e "./$it/.git" ] || sh -ec "$other_worktrees" - "./$it"
            sh -ec "$left_commits" - "$common"
        } | while read -r id name; do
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
    export theirs outside_remotes only_staged left_commits other_worktrees
    {
        git ls-tree -r -d -z --name-only "$tree"
        printf '%s\n' "$nested" | tr '\n' '\0'
        # A submodule that is not checked out still has its repository.
        [ ! -d .git/modules ] || find .git/modules -name objects -prune -o -name HEAD -print0
    } | xargs -0 -r sh -ec "$copy_nested" -
}
