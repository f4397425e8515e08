# shellcheck shell=sh
# Installs or removes the hub's service, as root on a machine that is reached over SSH.
set -eu
unit=nodegraft-hub.service
# It stays if the connection breaks, and so a repeat still makes the restart.
restart_owed=/run/nodegraft-hub.restart

# replace PATH MODE: the new content is staged beside it.
replace() {
    chmod "$2" "$1.nodegraft-new"
    sync "$1.nodegraft-new"
    : >$restart_owed
    mv "$1.nodegraft-new" "$1"
}

# put_binary PATH SHA256: from standard input.
put_binary() {
    (umask 077 && cat >"$1.nodegraft-new")
    if [ "$(sha256sum <"$1.nodegraft-new")" != "$2  -" ]; then
        rm "$1.nodegraft-new"
        echo "the binary arrived damaged" >&2
        exit 1
    fi
    replace "$1" 755
}

# put PATH MODE BASE64 [COPY]: COPY gets a content that is replaced.
put() {
    if [ -f "$1" ] && [ "$(base64 -w0 <"$1")" = "$3" ]; then
        return
    fi
    [ -z "${4-}" ] || [ ! -f "$1" ] || cp -p "$1" "$4"
    (umask 022 && mkdir -p "${1%/*}")
    (umask 077 && printf %s "$3" | base64 -d >"$1.nodegraft-new")
    replace "$1" "$2"
}

start() {
    verb=start since=$(date +%s)
    [ ! -e $restart_owed ] || verb=restart
    systemctl daemon-reload
    systemctl enable --quiet $unit
    if systemctl $verb $unit 2>/dev/null; then
        rm -f $restart_owed
        echo "nodegraft end done"
    else
        journalctl --sync || true
        # The journal cannot always tell the unit of a process that has just ended.
        journalctl --quiet --output cat --priority err --since "@$since" \
            _SYSTEMD_UNIT=$unit + SYSLOG_IDENTIFIER=nodegraft | sed 's/^/nodegraft log /'
        echo "nodegraft end failed"
    fi
}

# remove PATH...
remove() {
    systemctl disable --quiet $unit 2>/dev/null || true
    systemctl stop $unit 2>/dev/null || ! systemctl is-active --quiet $unit
    if [ -e /sys/class/net/graft-hub ] && ! ip link delete graft-hub; then
        echo "nodegraft log the interface graft-hub and its routes stay until the next boot"
    fi
    rm -rf --one-file-system /var/lib/nodegraft-hub $restart_owed "$@"
    rmdir /etc/nodegraft 2>/dev/null || true
    systemctl daemon-reload
    systemctl reset-failed $unit 2>/dev/null || true
    echo "nodegraft end done"
}
