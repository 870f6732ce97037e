# Sourced after _setup.sh: servers from Debian's packages, unpacked rather than installed, so that no service starts.

# debian_tree FOLDER PACKAGE...: unpacks the packages, and those they need that this machine lacks, without root.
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

install_ssh() {
    local tree=$venv/openssh program part options=
    if ! PATH=$PATH:/usr/sbin command -v sshd >/dev/null || ! command -v ssh >/dev/null; then
        debian_tree "$tree" openssh-server openssh-client || {
            echo "elaunch: the tests need OpenSSH, and apt-get could not fetch it. Put sshd and ssh on PATH." >&2
            exit 1
        }
        for part in Session Auth; do # from 9.8 on, sshd is several programs
            program=$tree/usr/lib/openssh/sshd-${part,}
            [ ! -x "$program" ] || options+=" -o Sshd${part}Path=${program@Q}"
        done
        local libraries=$tree/usr/lib/$(uname -m)-linux-gnu
        for program in "$tree"/usr/{bin/ssh,bin/ssh-keygen,sbin/sshd}; do
            {
                echo '#!/usr/bin/env bash'
                echo "LD_LIBRARY_PATH=${libraries@Q} exec ${program@Q}$([[ $program != */sshd ]] || echo "$options") \"\$@\""
            } >"$venv/bin/${program##*/}"
            chmod +x "$venv/bin/${program##*/}"
        done
    fi
    if [ "$(id -u)" = 0 ]; then # only root's sshd insists on an account and an empty folder to drop into
        mkdir -p /run/sshd
        id sshd >/dev/null 2>&1 || useradd --system --no-create-home --home-dir /run/sshd --shell /usr/sbin/nologin sshd
    fi
}
