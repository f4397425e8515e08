#!/bin/bash
# Fits an image to the lab, from the seed. cloud-init runs it at each boot, before it acts on the user data.
set -euo pipefail

[[ ! -e /var/lib/lab/done ]] || exit 0
tar --extract --no-same-owner --file "$(dirname "$0")/files.tar" --directory /
if command -v restorecon >/dev/null; then
    restorecon -R /etc/systemd/system /etc/cni /var/lib/lab || true
fi

if command -v update-ca-trust >/dev/null; then
    cp /var/lib/lab/ca.crt /etc/pki/ca-trust/source/anchors/lab.crt
    update-ca-trust
else
    # What update-ca-certificates would do, in a fraction of its time under emulation.
    cp /var/lib/lab/ca.crt /usr/local/share/ca-certificates/lab.crt
    cat /var/lib/lab/ca.crt >>/etc/ssl/certs/ca-certificates.crt
fi

if [[ -d /var/lib/lab/packages ]]; then
    if command -v dnf >/dev/null; then
        dnf install --assumeyes --disablerepo='*' /var/lib/lab/packages/*.rpm
    else
        dpkg --install /var/lib/lab/packages/*.deb
    fi
fi

[[ ! -e /var/lib/lab/swap.sh ]] || bash /var/lib/lab/swap.sh
[[ ! -e /var/lib/lab/before-join.sh ]] || bash /var/lib/lab/before-join.sh
cp /etc/fstab /proc/modules /var/lib/lab/
systemctl enable lab-shell.service
systemctl start --no-block lab-shell.service
touch /var/lib/lab/done
# The user data's files are not written yet, so this does not save them from a power cut.
sync
