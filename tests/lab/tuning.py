"""Settings that save processor time in the scenarios' labs."""

GO_RUNTIME = {"GOMAXPROCS": "1", "GOGC": "400"}
"""Labs share the cores, so a second thread only wakes and spins. Memory is less scarce."""

IDLE_GENERATORS = (
    "cryptsetup",
    "debug",
    "getty",
    "gpt-auto",
    "hibernate-resume",
    "integritysetup",
    "rc-local",
    "run",
    "system-update",
    "sysv",
    "veritysetup",
)
"""systemd starts each at every reload, and none finds anything to do on a lab machine."""

MASKS = tuple(f"etc/systemd/system-generators/systemd-{each}-generator" for each in IDLE_GENERATORS)

FILES = {
    "etc/systemd/system.conf.d/10-lab.conf": (
        f"[Manager]\nDefaultEnvironment={' '.join(map('='.join, GO_RUNTIME.items()))}\n"
    ),
    # The default, sntrup761, takes a tenth of a second for each connection.
    "etc/ssh/sshd_config.d/10-lab.conf": "KexAlgorithms curve25519-sha256\n",
    # Nobody is there to answer the questions that dpkg-preconfigure collects.
    "etc/apt/apt.conf.d/99-lab": '#clear DPkg::Pre-Install-Pkgs;\nAcquire::Languages "none";\n',
}
