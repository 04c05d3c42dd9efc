#!/usr/bin/env bash
# Installs the command, the C libraries and their headers, and the files for pkg-config and CMake, from a finished
# build. DESTDIR goes before every path that is written, and into no file.
#
#   install.sh BUILD_FOLDER PREFIX
set -euo pipefail
export LC_ALL=C
umask 022

fail() {
  printf 'install.sh: %s\n' "$1" >&2
  exit 2
}

if [ $# != 2 ] || [ -z "$2" ]; then
  fail "usage: install.sh BUILD_FOLDER PREFIX"
fi
[[ $2 != *[$'\n\r']* ]] || fail "PREFIX has a line break, which a pkg-config file cannot hold"
checkout=$(realpath -- "$(dirname "$0")/..")
build=$(realpath --canonicalize-missing -- "$1")
prefix=$(realpath --canonicalize-missing --no-symlinks -- "$2")
for file in tensorlane libtensorlane_c.so libtensorlane_c.a libtensorlane_soft_verbs.so; do
  [ -f "$build/$file" ] || fail "BUILD_FOLDER $build has no $file; build the whole workspace first"
done
version=$(sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"/\1/p' "$checkout/Cargo.toml")
IFS=. read -r major minor _ <<<"$version"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# put MODE FILE PATH. The rename leaves running programs with the old file, and shows no one half of the new one.
put() {
  local path=${DESTDIR:-}$prefix/$3
  mkdir -p -- "${path%/*}"
  install -m "$1" -- "$2" "$path.new"
  mv -fT -- "$path.new" "$path"
}

# put_link TARGET PATH
put_link() {
  local path=${DESTDIR:-}$prefix/$2
  ln -sfT -- "$1" "$path.new"
  mv -fT -- "$path.new" "$path"
}

# Cargo's archive holds Rust's standard library, and stubs with the names of libibverbs' and librdmacm's functions.
# Those would collide with a program's own, or with its MPI's, so it becomes one object in which they are local.
make_static_library() {
  "${NM:-nm}" --dynamic --defined-only "$build/libtensorlane_c.so" | awk '$3 ~ /^tl_/ { print $3 }' >"$work/exports"
  local roots
  mapfile -t roots < <(sed 's/^/--require-defined=/' "$work/exports")
  # A section group that is kept would be merged with another Rust library's, which has the same name.
  "${LD:-ld}" --relocatable --gc-sections --force-group-allocation "${roots[@]}" \
    "$build/libtensorlane_c.a" -o "$work/tensorlane.o"
  # ar and nm give embedded bitcode to any LLVM plugin that is installed, and an older one crashes on it.
  "${OBJCOPY:-objcopy}" --keep-global-symbols="$work/exports" --remove-section=.llvmbc --remove-section=.llvmcmd \
    "$work/tensorlane.o"
  "${AR:-ar}" crsD "$work/libtensorlane.a" "$work/tensorlane.o"
}

# The flag that lets a program find the shared library when it runs.
# shellcheck disable=SC2016 # pkg-config expands the variable.
rpath_flag() {
  case $prefix in
    *:*) echo "install.sh: an rpath cannot hold the colon in PREFIX, so tensorlane.pc gives none" >&2 ;;
    *,*) echo '-Xlinker -rpath=${libdir}' ;;
    *) echo '-Wl,-rpath,${libdir}' ;;
  esac
}

# put_template NAME FOLDER
put_template() {
  local text
  text=$(sed -e "s/@VERSION@/$version/g" -e "s/@MAJOR@/$major/g" -e "s/@MINOR@/$minor/g" -e "s/@RPATH@/$rpath/" \
    "$checkout/bindings/c/package/$1.in")
  # The prefix goes in last and by concatenation, so that nothing in it is taken for a pattern.
  if [[ $text == *@PREFIX@* ]]; then
    text=${text%%@PREFIX@*}$escaped_prefix${text#*@PREFIX@}
  fi
  printf '%s\n' "$text" >"$work/$1"
  put 644 "$work/$1" "$2/$1"
}

make_static_library
rpath=$(rpath_flag)
escaped_prefix=$(printf '%s\n' "$prefix" | sed 's/[[:space:]\\"'\''#{]/\\&/g')

put 755 "$build/tensorlane" bin/tensorlane
put 755 "$build/libtensorlane_soft_verbs.so" lib/libtensorlane_soft_verbs.so
put 755 "$build/libtensorlane_c.so" "lib/libtensorlane.so.$version"
put_link "libtensorlane.so.$version" "lib/libtensorlane.so.$major"
put_link "libtensorlane.so.$major" lib/libtensorlane.so
put 644 "$work/libtensorlane.a" lib/libtensorlane.a
for file in "$checkout"/bindings/c/include/*; do
  put 644 "$file" "include/${file##*/}"
done
put_template tensorlane.pc lib/pkgconfig
put_template tensorlane-config.cmake lib/cmake/tensorlane
put_template tensorlane-config-version.cmake lib/cmake/tensorlane
for file in "$checkout"/LICENSE-*; do
  put 644 "$file" "share/doc/tensorlane/${file##*/}"
done
