# Sourced by the other scripts. `set_up run`, `set_up lint` and `set_up test` make .venv and install what that script lacks.
# shellcheck shell=bash

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv

say() { printf 'vkfuse: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }
python_can() { "$1" -c "${@:2}" 2>/dev/null; }

# Fails, and leaves the telling to its caller, if this user cannot install packages.
apt_get() {
    local sudo=()
    has apt-get || return 1
    if ((EUID != 0)); then
        has sudo || return 1
        sudo=(sudo)
        [[ -t 2 ]] || sudo+=(--non-interactive)
    fi
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"
}

apt_update() {
    [[ -v is_apt_updated ]] || apt_get update || true # one broken source should not keep the others from being used
    is_apt_updated=1
}

apt_install() {
    say "missing: $*"
    apt_update
    apt_get install --yes --no-install-recommends "$@" >/dev/null
}

# Prints the path of a Python that is new enough, or nothing. UV_PYTHON may name one for a new .venv.
find_python() {
    local name
    for name in "$venv/bin/python" ${UV_PYTHON:+"$UV_PYTHON"} python3 /usr/bin/python3 python3.{13,12,11,14}; do
        python_can "$name" 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' && return
    done
    true
}

install_python() {
    has python3 || apt_install python3 || true
    [[ -z $(find_python) ]] || return 0
    local name
    apt_update
    for name in python3.{13,12,11}; do
        if apt-cache show "$name-venv" >/dev/null 2>&1; then
            apt_install "$name" "$name-venv" || true
            return
        fi
    done
}

python_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }

is_recent_uv() {
    local version
    version=$("$1" --version 2>/dev/null) && [[ ! $version =~ ^uv\ 0\.[0-8]\. ]]
}

# Sets `uv`. Any Python will do for fetching it, however old.
find_uv() {
    for uv in "$root/.uv/bin/uv" uv; do
        is_recent_uv "$uv" && return
    done
    uv=$root/.uv/bin/uv
    local fetcher=${python:-python3} package
    has "$fetcher" || die "Python is missing. As root: apt-get install python3-venv"
    say "installing uv in $root/.uv"
    if python_can "$fetcher" 'import pip'; then
        "$fetcher" -m pip install --quiet --upgrade --target "$root/.uv" 'uv>=0.9'
        return
    fi
    package=python$(python_version "$fetcher")-venv
    python_can "$fetcher" 'import ensurepip' || apt_install "$package" ||
        die "$fetcher has neither pip nor venv. Put uv on the PATH or, as root: apt-get install $package"
    "$fetcher" -m venv --clear "$root/.uv"
    "$root/.uv/bin/python" -m pip install --quiet 'uv>=0.9'
}

# Whether kp was built with today's kp_addition.cpp, whose digest it then holds.
has_full_kp() {
    python_can "$venv/bin/python" 'import importlib.util as u, sys; assert sys.argv[1].encode() in open(u.find_spec("kp").origin, "rb").read()' \
        "$(addition_digest)"
}
addition_digest() { sha256sum <"$root/scripts/kp_addition.cpp" | cut -c -64; }
has_header() { [[ -e /usr/include/$1 || -e /usr/local/include/$1 ]]; }

has_manifest() {
    local folder
    for folder in /etc /usr/share /usr/local/share "${XDG_DATA_HOME:-${HOME:-}/.local/share}"; do
        compgen -G "$folder/vulkan/$1" >/dev/null && return
    done
    false
}

# These print the Debian packages that would supply what is not there.
missing_to_build_kp() {
    has_full_kp && return
    has g++ || echo g++
    has make || echo make
    has_header vulkan/vulkan.hpp || echo libvulkan-dev
    has_header fmt/core.h || echo libfmt-dev
    [[ -z $python ]] ||
        python_can "$python" 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' ||
        echo "python$(python_version "$python")-dev"
}

missing_to_use_vulkan() {
    python_can "${python:-python3}" 'import ctypes; ctypes.CDLL("libvulkan.so.1")' || echo libvulkan1
    if [[ $purpose == test ]]; then
        has_manifest 'icd.d/lvp_icd*.json' || echo mesa-vulkan-drivers
        has_manifest explicit_layer.d/VkLayer_khronos_validation.json || echo vulkan-validationlayers
    else
        [[ -n ${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-} ]] || has_manifest 'icd.d/*.json' || echo mesa-vulkan-drivers
    fi
}

missing_to_test() {
    [[ $purpose == test ]] || return 0
    has glslangValidator || echo glslang-tools # the distribution's, as the oldest that users will have
    has g++ || echo g++
    has_header vulkan/vk_layer.h || echo libvulkan-dev
    has systemd-analyze && has systemd-socket-activate || echo systemd
    has setpriv || echo util-linux
}

look_around() {
    python=$(find_python) missing=()
    [[ $purpose != lint ]] || return 0
    mapfile -t missing < <({ missing_to_build_kp; missing_to_use_vulkan; missing_to_test; } | sort -u)
}

# While this stays the same, installing again would change nothing.
state() {
    printf '%s\n' "$root" "$EUID" "${missing[*]}" "$(cksum <pyproject.toml)"
    [[ $purpose == lint ]] || { addition_digest; ! has_full_kp || echo kp; }
}

# --inexact leaves alone what the user has installed there, and what the other script has.
sync_venv() {
    env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT="$venv" "$uv" sync --inexact --python "${python:-3.12}" "$@"
}

# uv's cache cannot tell one build of kp from another.
build_kp() {
    say "building kp, which takes a minute"
    CMAKE_TOOLCHAIN_FILE=$root/scripts/kp.cmake sync_venv --only-group kompute --reinstall-package kp --no-cache
}

# Gets one that is new enough for tensor cores, and puts it on the PATH for kp's build. After a failure, the next run
# tries again, unless the failure was slow: a network that drops packets would hold up every command.
get_glslang() {
    local path began=$SECONDS gave_up=$venv/.gave-up-on-glslang
    if [[ -f $gave_up && ! -f $venv/share/vkfuse/glslang/.ready ]]; then
        say "the last download of glslang failed. To try again, delete $gave_up"
    elif path=$("$venv/bin/vkfuse" install-glslang); then
        PATH=$PATH:$(dirname "$path")
    elif (($? == 1 && SECONDS - began > 60)); then
        touch "$gave_up"
    fi
}

install() {
    if [[ -z $python ]]; then
        install_python
        look_around
    fi
    if ((${#missing[@]})); then
        apt_install "${missing[@]}" || say "they could not be installed, which takes apt and root or sudo"
        look_around
    fi
    [[ $purpose == run || ${#missing[@]} == 0 ]] || die "the tests cannot run. As root: apt-get install ${missing[*]}"
    find_uv
    [[ -n $python ]] || say "there is no Python 3.11 or newer here, so uv will download one"
    case $purpose in
    lint) sync_venv --group test; return ;;
    test) sync_venv --group test; has_full_kp || build_kp; return ;;
    esac
    sync_venv
    get_glslang
    has glslangValidator || apt_install glslang-tools || true
    if ! has_full_kp && has glslangValidator && [[ -z $(missing_to_build_kp) ]]; then
        build_kp || say "kp did not build: the reason is above"
    fi
}

# from_conda_forge FOLDER PACKAGE...: installs them there, unless that has been done.
from_conda_forge() { "$venv/bin/python" -m vkfuse_daemon.commands.downloads.conda conda-forge "$@"; }

# In a subshell, and off the standard streams: the caller's directory, input and output are the command's.
set_up() (
    purpose=$1
    stamp=$venv/.ready-to-$purpose
    cd "$root" || exit
    exec 9<"scripts/$purpose" # the checks start side by side, and one installs for all
    ! has flock || flock 9
    look_around
    if [[ ! -f $stamp || $(<"$stamp") != "$(state)" ]]; then
        install
        look_around
        state >"$stamp"
    elif [[ $purpose == run ]]; then
        get_glslang
    fi
    [[ $purpose != lint ]] || return 0
    has_full_kp || say "running without vkfuse's build of kp, so the vulkan provider serves in place of kompute"
    if ((${#missing[@]})); then
        say "to get what is missing, as root: apt-get install ${missing[*]}"
    elif ! has_full_kp; then
        say "to try building it again, delete $stamp"
    fi
) </dev/null >&2
