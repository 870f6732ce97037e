# Sourced after _setup.sh: OpenSSH for the tests of --hosts.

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
