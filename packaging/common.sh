# shellcheck shell=bash
# What the scripts that fill dist/ share.

# arch_of BINARY: amd64 or arm64.
arch_of() {
    case $(readelf --file-header "$1") in
    *X86-64*) echo amd64 ;;
    *AArch64*) echo arm64 ;;
    *) echo "$1 is for neither amd64 nor arm64" >&2 && return 1 ;;
    esac
}

# release_version BINARY: $VERSION, or else what the binary says. $NATIVE answers for one that does not run here.
release_version() {
    if [[ -n ${VERSION-} ]]; then
        echo "$VERSION"
    else
        "$(readlink -f "${NATIVE:-$1}")" --version | cut -d' ' -f2
    fi
}

# write_checksums OUTPUT
write_checksums() {
    (cd "$1" && sha256sum nodegraft[-_]* >SHA256SUMS)
}
