# shellcheck shell=bash
# What the scripts share. Sourcing this moves to the top of the source tree.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
build_dir=${COLLD_BUILD_DIR:-build}

# Whether the checks should also do what is slow and seldom finds anything.
thorough() {
    [[ -n ${COLLD_THOROUGH:-} ]]
}

build_packages=(
    build-essential cmake ninja-build pkg-config clang-19 lld-19 protobuf-c-compiler
    libuv1-dev libprotobuf-c-dev libfabric-dev libsystemd-dev libhwloc-dev libjansson-dev
    libsodium-dev libgcrypt20-dev libmicrohttpd-dev libdw1 libcmocka-dev help2man iproute2 jq
)

heading() {
    printf '\n== %s\n' "$*"
}

# Runs a command while no other script runs one in this way, since CI runs two side by side.
exclusively() {
    flock --close scripts "$@"
}

# Installs those of the Debian packages that are missing. Elsewhere CMake names what it lacks.
install_packages() {
    command -v dpkg-query >/dev/null || return 0
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    heading "Installing ${missing[*]}"
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
            return 1
        fi
        apt=(sudo "${apt[@]}")
    fi
    exclusively "${apt[@]}" update
    exclusively "${apt[@]}" -o DPkg::Lock::Timeout=120 install -y --no-install-recommends \
        "${missing[@]}"
}

# Builds in $build_dir. The arguments go to CMake.
build() {
    install_packages "${build_packages[@]}"
    heading "Building in $build_dir"
    local generator=()
    if [[ ! -e $build_dir/CMakeCache.txt ]] && command -v ninja >/dev/null; then
        generator=(-G Ninja)
    fi
    exclusively cmake -S . -B "$build_dir" --log-level=WARNING "${generator[@]}" "$@"
    exclusively cmake --build "$build_dir" --parallel "$(nproc)"
}

# What CI checks fetch is kept here between runs.
tools_dir=$(realpath -m "$build_dir/tools")

# Installs packages from conda-forge in $tools_dir/$1, once.
install_conda() {
    local name=$1
    shift
    [[ ! -e $tools_dir/$name/installed ]] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "micromamba was not found: it is needed to install $* from conda-forge" >&2
        return 1
    fi
    rm -rf "${tools_dir:?}/$name"
    micromamba create --quiet --yes --prefix "$tools_dir/$name" --channel conda-forge "$@"
    touch "$tools_dir/$name/installed"
}

# Runs the stages that the arguments name, or all in the array `stages`, and says how long each took.
run_stages() {
    local stage start
    # shellcheck disable=SC2154 # the script that calls this sets it
    (($#)) || set -- "${stages[@]}"
    for stage; do
        if [[ " ${stages[*]} " != *" $stage "* ]]; then
            echo "There is no stage \"$stage\": choose from ${stages[*]}" >&2
            return 2
        fi
    done
    for stage; do
        heading "$stage"
        start=$SECONDS
        "check_${stage//-/_}"
        echo "$stage passed in $((SECONDS - start)) s"
    done
}

fail() {
    echo "$*" >&2
    exit 1
}
