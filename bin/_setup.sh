# Sourced by the commands in bin/: makes .venv on first use and keeps it in step with pyproject.toml.
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
venv=$root/.venv

# install NAME [EXTRAS]: installs the checkout once for each version of pyproject.toml.
install() {
    local stamp=$venv/installed-$1
    cmp -s "$root/pyproject.toml" "$stamp" && return
    mkdir -p "$venv"
    (
        flock 9 # several jobs may start at once in a fresh clone
        cmp -s "$root/pyproject.toml" "$stamp" && exit
        echo "elaunch: setting up $venv" >&2
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        # In compat mode, no import hook is loaded each time that Python starts.
        "$venv/bin/pip" install --quiet --config-settings editable_mode=compat --editable "$root${2:-}" >&2
        "$venv/bin/python" -m compileall -q "$root/elaunch"
        cp "$root/pyproject.toml" "$stamp"
    ) 9>"$venv/setup.lock"
}

# side_packages FOLDER ARGUMENT...: has pip install into a folder of its own, for PYTHONPATH, once for these arguments.
side_packages() {
    local folder=$1
    shift
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ] || return 0
    rm -rf "$folder"
    "$venv/bin/pip" install --quiet --target "$folder" "$@" >&2 && echo "$*" >"$folder/installed"
}

# torchft imports names that OpenTelemetry has dropped since 1.39, so these stay apart from the environment's own.
# Warm starts preload only what is in a folder of this name.
install_torchft() {
    side_packages "$venv/torchft/site-packages" --no-deps torchft==0.2.0 importlib-metadata==8.7.0 zipp \
        opentelemetry-{api,sdk,proto,exporter-otlp-proto-http,exporter-otlp-proto-common}==1.39.0 \
        opentelemetry-semantic-conventions==0.60b0
}

# debian_tree FOLDER PACKAGE...: unpacks the packages, and those they need that this machine lacks, without root.
# Nothing is installed, so no service starts.
debian_tree() (
    folder=$1
    shift
    [ ! -d "$folder" ] || exit 0
    command -v apt-get >/dev/null || exit 1
    work=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)"
        -o Debug::NoLocking=1)
    "${apt[@]}" update >&2 &&
        "${apt[@]}" install --download-only --reinstall --no-install-recommends "$@" >&2 || exit 1
    for package in "$work"/cache/archives/*.deb; do
        dpkg-deb --extract "$package" "$work/tree" || exit 1
    done
    mv "$work/tree" "$folder"
)

debian_etcd() {
    debian_tree "$venv/etcd" etcd-server && ln -sf "$venv/etcd/usr/bin/etcd" "$venv/bin/"
}

debian_chromium() (
    home=$venv/chromium
    echo "elaunch: fetching Chromium into $home" >&2
    debian_tree "$home" chromium chromium-common fonts-dejavu-core && cd "$home" || exit 1
    echo "<fontconfig><dir>/usr/share/fonts</dir><dir>$home/usr/share/fonts</dir><cachedir>$home/cache</cachedir></fontconfig>" \
        >"$home/fonts.conf"
    libraries=$(find "$home" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q FONTCONFIG_FILE=%q exec %q "$@"\n' \
        "$libraries" "$home/fonts.conf" "$home/usr/lib/chromium/chromium" >chromium
    chmod +x chromium && ./chromium --version >&2 && mv chromium "$venv/bin/"
)

# conda_environment FOLDER PACKAGE...: makes it from conda-forge, once.
conda_environment() {
    local folder=$1 conda
    shift
    [ ! -e "$folder/complete" ] || return 0
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    echo "elaunch: fetching $* into $folder" >&2
    rm -rf "$folder"
    "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2 &&
        touch "$folder/complete"
}

# conda_program PACKAGE [PROGRAM]
conda_program() {
    conda_environment "$venv/conda-$1" "$1" && ln -sf "$venv/conda-$1/bin/${2:-$1}" "$venv/bin/"
}

# conda_python FOLDER VERSION
conda_python() {
    conda_environment "$1" "python=$2" pip || {
        echo "elaunch: the tests need conda-forge's Python $2, and could not fetch it. Put micromamba, mamba or conda on PATH." >&2
        exit 1
    }
}

# test_pythons VERSION...: conda-forge's builds, where tests/support/pythons.py looks for them.
test_pythons() {
    local version
    for version in "$@"; do
        conda_python "$root/.venv/conda-python-$version" "$version"
    done
}

# The Pythons that the default tests run workers on.
suite_pythons() {
    test_pythons 3.8 3.14 "$(python_version)"
}

python_version() {
    "$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())'
}

install_test_parts() {
    install test '[test]'
    export PATH=$venv/bin:$PATH
    command -v etcd >/dev/null || debian_etcd || conda_program etcd || {
        echo "elaunch: the tests need etcd, and neither apt-get nor conda could fetch it. Put etcd 3.4 or later on PATH." >&2
        exit 1
    }
    command -v minio >/dev/null || conda_program minio-server minio || {
        echo "elaunch: the tests need an S3 server, and conda could not fetch one. Put minio on PATH." >&2
        exit 1
    }
    [ -n "$(type -P chromium chromium-browser google-chrome)" ] || debian_chromium || {
        echo "elaunch: the tests need Chromium, and Debian's package could not be fetched. Put chromium or google-chrome on PATH." >&2
        exit 1
    }
    # Start-up time counts in many tests, and PYTHONDONTWRITEBYTECODE would add compiling to each start.
    python -m compileall -q "$root/elaunch"
}
