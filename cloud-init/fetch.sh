#!/bin/sh
# fetch.sh UNIT: fetches nodegraft before that unit first starts. systemd runs it again until it
# succeeds, across reboots too, and then it removes itself.
set -eu

ca_file=
curl_settings=
url='@URL@'
sha256='@SHA256@'
binary=/usr/bin/nodegraft
part=$binary.part

# The URL may hold a signature, so it is never an argument.
download() {
    if command -v curl >/dev/null; then
        curl --config - --globoff --fail --silent --show-error --location --connect-timeout 15 \
            --speed-limit 1000 --speed-time 30 --output "$part" <<END
url = "$url"
$curl_settings
END
    else
        python3 -c 'import shutil, sys, urllib.request as web
shutil.copyfileobj(web.urlopen(input(), timeout=30), sys.stdout.buffer)' >"$part" <<END
$url
END
    fi
}

# A proxy that inspects TLS has its own CA.
download_inspected() (
    export CURL_CA_BUNDLE="$ca_file" SSL_CERT_FILE="$ca_file"
    [ -n "$ca_file" ] && download
)

is_intact() {
    [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$sha256  -" ]
}

give_up() {
    rm -f "$part"
    echo "$1" >&2
    exit 1
}

if ! is_intact $binary; then
    download || download_inspected || give_up "cannot download nodegraft; check the network and the URL in $0"
    is_intact $part || give_up "the download does not have the SHA-256 $sha256; check the URL and hash in $0"
    chmod 755 $part
    sync $part
    mv $part $binary
fi
rm -f "/etc/systemd/system/$1.d/10-fetch.conf"
rmdir "/etc/systemd/system/$1.d" 2>/dev/null || true
systemctl daemon-reload
rm "$0"
