//! The other flags of `kubeadm join`. Each is taken, or refused with the reason.

use clap::Args;
use model::skips::Skip;
use model::{Problem, Result, paths};

#[derive(Args)]
pub struct KubeadmFlags {
    #[arg(long, hide = true)]
    cri_socket: Option<String>,
    #[arg(long, hide = true)]
    tls_bootstrap_token: Option<String>,
    #[arg(long, hide = true, value_delimiter = ',')]
    ignore_preflight_errors: Vec<String>,
    /// Its log level, which has no meaning here.
    #[arg(long = "v", hide = true)]
    _level: Option<u8>,

    #[arg(long, hide = true)]
    control_plane: bool,
    #[arg(long, hide = true)]
    certificate_key: Option<String>,
    #[arg(long, hide = true)]
    apiserver_advertise_address: Option<String>,
    #[arg(long, hide = true)]
    apiserver_bind_port: Option<String>,
    #[arg(long, hide = true)]
    discovery_token_unsafe_skip_ca_verification: bool,
    #[arg(long, hide = true)]
    discovery_file: Option<String>,
    #[arg(long = "config", hide = true)]
    join_configuration: Option<String>,
    #[arg(long, hide = true)]
    patches: Option<String>,
    #[arg(long, hide = true)]
    skip_phases: Option<String>,
}

impl KubeadmFlags {
    /// Gives what they ask to skip. `token` is that of `--token`.
    pub fn check(&self, token: Option<&str>) -> Result<Option<Skip>> {
        let for_control_plane = self.control_plane
            || self.certificate_key.is_some()
            || self.apiserver_advertise_address.is_some()
            || self.apiserver_bind_port.is_some();
        let is_other_socket = |socket: &String| {
            let path = socket.trim_start_matches("unix://");
            path.strip_prefix("/var").unwrap_or(path) != paths::CONTAINERD_SOCKET
        };
        let refusals = [
            (
                for_control_plane,
                "--control-plane, --certificate-key or --apiserver-*",
                "nodegraft makes only worker nodes",
                "Leave them out, or join this machine with kubeadm.",
            ),
            (
                self.cri_socket.as_ref().is_some_and(is_other_socket),
                "this --cri-socket",
                "nodegraft runs pods on containerd, at its usual socket",
                "Leave it out.",
            ),
            (
                self.tls_bootstrap_token.as_deref().is_some_and(|second| Some(second) != token),
                "this --tls-bootstrap-token",
                "nodegraft uses one token for the discovery and for the CSR",
                "Give that one as --token.",
            ),
            (
                self.discovery_token_unsafe_skip_ca_verification,
                "--discovery-token-unsafe-skip-ca-verification",
                "whoever answered at that address would get root on this machine",
                "Give --discovery-token-ca-cert-hash, as `kubeadm token create --print-join-command` prints it.",
            ),
            (
                self.discovery_file.is_some(),
                "--discovery-file",
                "nodegraft takes the cluster from its own configuration",
                "Put the file's server and CA in spec.cluster.apiServerEndpoint and certificateAuthority.",
            ),
            (
                self.join_configuration.is_some(),
                "--config",
                "nodegraft reads a NodeConfig, and not kubeadm's JoinConfiguration",
                "Name a NodeConfig with -c.",
            ),
            (
                self.patches.is_some(),
                "--patches",
                "nodegraft writes kubelet's configuration itself",
                "Put those settings in spec.kubelet.config.",
            ),
            (
                self.skip_phases.as_deref().is_some_and(|phases| phases != "preflight"),
                "this --skip-phases",
                "of kubeadm's phases, nodegraft can skip only preflight",
                "See --skip.",
            ),
        ];
        let given = refusals.into_iter().filter(|(is_given, ..)| *is_given);
        let problem =
            |(_, flag, cause, fix)| Problem::new(format!("cannot join with {flag}"), cause, fix);
        Problem::all("cannot take these flags of kubeadm's", given.map(problem).collect())?;

        let ignored = &self.ignore_preflight_errors;
        if self.skip_phases.is_some() || ignored.iter().any(|name| name.eq_ignore_ascii_case("all"))
        {
            return Ok(Some(Skip::Preflight));
        }
        if !ignored.is_empty() {
            tracing::warn!(
                "--ignore-preflight-errors names checks of kubeadm's, and has no effect; `--skip preflight` leaves out all of nodegraft's"
            );
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        flags: KubeadmFlags,
    }

    fn check(flags: &str) -> Result<Option<Skip>> {
        Line::parse_from(["join"].into_iter().chain(flags.split(' '))).flags.check(Some("t"))
    }

    #[test]
    fn flags_that_ask_for_what_happens_anyway_are_taken() {
        for flags in [
            "--cri-socket unix:///var/run/containerd/containerd.sock --v=5",
            "--cri-socket /run/containerd/containerd.sock --tls-bootstrap-token t",
            "--ignore-preflight-errors=Swap,NumCPU",
        ] {
            assert_eq!(check(flags), Ok(None), "{flags}");
        }
        for flags in ["--ignore-preflight-errors=Swap,All", "--skip-phases preflight"] {
            assert_eq!(check(flags), Ok(Some(Skip::Preflight)), "{flags}");
        }
    }

    #[test]
    fn the_others_are_refused_by_name_and_no_value_is_quoted() {
        for flag in [
            "--certificate-key",
            "--cri-socket",
            "--tls-bootstrap-token",
            "--discovery-file",
            "--config",
            "--patches",
            "--skip-phases",
        ] {
            let said = check(&format!("{flag} s3cret")).unwrap_err().one_line();
            assert!(said.contains(flag) && !said.contains("s3cret"), "{said}");
        }
        let both = check("--control-plane --discovery-token-unsafe-skip-ca-verification");
        assert!(both.unwrap_err().what.ends_with("for 2 reasons"));
    }
}
