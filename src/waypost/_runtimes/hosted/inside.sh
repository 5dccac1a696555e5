# waypost's half inside a hosted sandbox. Run as `sh inside.sh VERB ARGUMENTS`, with GNU's find, tar and coreutils.
# Names are kept in lists that NUL separates, since a name can hold any other byte.

here=/.waypost
jobs=$here/jobs
most_bytes=8388608  # of each stream, in one reply

# Commands

# begin JOB FEED FINISHED...: start the job whose script and input are in JOB.0, and forget those that are over.
begin() {
  job=$jobs/$1
  feed=$2
  shift 2
  for finished; do rm -f "$jobs/$finished".*; done
  : >"$job.out"
  : >"$job.err"
  setsid -f /bin/sh "$here/inside.sh" carry "$job" "$feed" </dev/null >/dev/null 2>&1
}

carry() {
  echo $$ >"$1.pid"
  feed "$1" "$2" | /bin/sh -c 'IFS= read -r script; eval "$script"' >"$1.out" 2>"$1.err"
}

# With `more`, input comes in numbered pieces, of which an empty one is the last.
feed() {
  piece=0
  while [ -s "$1.$piece" ] && cat "$1.$piece" && [ "$2" = more ]; do
    rm -f "$1.$piece"
    piece=$((piece + 1))
    until [ -e "$1.$piece" ] || [ ! -e "$1.out" ]; do sleep 0.05; done
  done
}

has_ended() {
  [ -s "$job.pid" ] && read -r pid <"$job.pid" || return 1
  { read -r stat <"/proc/$pid/stat"; } 2>/dev/null || return 0
  case ${stat##*) } in Z*) return 0; esac
  return 1
}

# poll JOB REPLY MARK OUT ERR CALM MOST: put the output beyond the offsets OUT and ERR into the file JOB.REPLY.
# It waits for the job's end; or CALM hundredths of a second if there is output; or MOST if there is none.
poll() {
  job=$jobs/$1
  waited=0
  while :; do
    state=open
    has_ended && state=closed
    [ $state = open ] && tail -c 60 "$job.err" | grep -qaF "$3" && tail -c 60 "$job.out" | grep -qaF "$3" && state=marked
    sizes=$(stat -c %s "$job.out" "$job.err") || exit
    out=$((${sizes%%[!0-9]*} - $4))
    err=$((${sizes##*[!0-9]} - $5))
    [ $state != open ] || [ $waited -ge "$7" ] || [ $((out + err)) -ge $most_bytes ] && break
    [ $waited -ge "$6" ] && [ $((out + err)) -gt 0 ] && break
    if [ $waited -lt 5 ]; then sleep 0.01; waited=$((waited + 1)); else sleep 0.1; waited=$((waited + 10)); fi
  done
  [ $out -le $most_bytes ] || { out=$most_bytes; state=open; }
  [ $err -le $most_bytes ] || { err=$most_bytes; state=open; }
  rm -f "$job.reply$(($2 - 1))"
  {
    echo "$state $out $err"
    tail -c "+$(($4 + 1))" "$job.out" | head -c $out
    tail -c "+$(($5 + 1))" "$job.err" | head -c $err
  } >"$job.reply$2"
}

# Files. `list.N` has a record for each path as the host has it in generation N: a stamp, a space and the name.
# `scope.sh`, which the host writes, defines `known` and `unknown`. Each runs `find` over some of the shared folders.

for_files() {
  set -e
  export LC_ALL=C
  cd $here
  . ./scope.sh
}

# Once this returns, whatever is written gets a later time than the file NAME has.
tick() {
  touch "$1" later
  until [ later -nt "$1" ]; do touch later; done
}

# A stamp proves nothing for a path that changes as it is read, or that is mapped for writing. It gets DOUBT instead.
list() {
  scope=$1
  doubt=$2
  tick began
  set -- -cnewer began
  for inode in $(cat /proc/[0-9]*/maps 2>/dev/null | grep ' rw.s ' | tr -s ' ' | cut -d ' ' -f 5 | sort -u); do
    set -- "$@" -o -inum "$inode"
  done
  set -- \( -type f -o -type d -o -type l -o -type p \) \( \( "$@" \) -printf "$doubt %p\\0" -o -printf "$stamp" \)
  # A listing that has failed would pass for deletions. It can fail because a folder goes as it is entered.
  $scope "$@" >found || $scope "$@" >found || $scope "$@" >found
  sort -z found
}
stamp='%i,%C@,%T@,%s %p\0'

everything() {
  known "$@" && unknown "$@"
}

names() {
  cut -z -d ' ' -f 2- "$1" >names
  sort -zu names
}

# unpack [OPTION]: delete and write what `push.tgz` says.
unpack() {
  for_files
  tar -xzPf push.tgz --occurrence $here/doomed
  xargs -0r rm -rf -- <doomed
  tick pushed
  tar -xzpPf push.tgz --no-same-owner --warning=no-timestamp --warning=no-unknown-keyword "$@"
  . ./times.sh
  rm push.tgz
}

# All that the known folders hold now is as the host has it.
settle() {
  for_files
  list known new >list.0
}

# push N: unpack, and note what was written, so that it does not come home again.
push() {
  unpack
  tick began
  xargs -0r /bin/sh -c 'find "$@" -maxdepth 0 \( -newer pushed -o -cnewer began \) -printf "pushed %p\0" -o -printf "$0"' \
    "$stamp" <sent >>"list.$1"
}

# Large files are often touched and no more, as git's packs are at each commit. `sums` has the host's hashes of them.
spare_the_same() {
  : >same
  [ -s sums ] || return 0
  cut -z -c 67- sums | sort -z | comm -z -12 - changed >large
  xargs -0r /bin/sh -c 'for file; do [ -h "$file" ] || [ ! -f "$file" ] || sha256sum -z "$file"; done' sh <large |
    sort -z | comm -z -12 - sums | cut -z -c 67- | sort -z >unchanged
  xargs -0r /bin/sh -c 'find "$@" -maxdepth 0 -printf "%m %T@ %p\0"; true' sh <unchanged >same
  comm -z -23 changed unchanged >rest
  mv rest changed
}

# pull N: pack what differs from generation N into `pull.tgz`. Exits with 64 if nothing does.
pull() {
  for_files
  new=list.$(($1 + 1))
  rm -f "list.$(($1 - 1))" pull.tgz
  sort -zu "list.$1" >old
  list everything "doubt$1" >"$new"
  comm -z -13 old "$new" >differing
  names differing >changed
  names old >old.names
  names "$new" >new.names
  comm -z -23 old.names new.names >gone
  [ -s changed ] || [ -s gone ] || exit 64
  spare_the_same
  tar -cPf pull.tgz -I 'gzip -1' --format=posix --pax-option=delete=atime,delete=ctime --numeric-owner \
    --hard-dereference --no-recursion --ignore-failed-read $here/gone $here/same --null -T changed 2>complaints ||
    [ $? = 1 ] || { cat complaints >&2; exit 1; }
  # A path that has changed since the listing has a new stamp, so the next pull has it.
  ! grep -av -e 'No such file' -e 'Not a directory' -e 'changed as we' -e 'removed before' -e 'shrank by' \
    -e 'socket ignored' complaints >&2
}

umask 022
"$@"
