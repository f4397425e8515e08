//! The result of discovery.

use model::Result;
use model::components::Inputs;
use model::config::Config;
use model::upgrade::Pins;

use crate::resources::Backend;
use crate::state::{not_joined, saved_config};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Asks AWS and the cluster, but registers, downloads and writes nothing.
    DryRun,
    Real,
}

impl Mode {
    pub fn is_dry_run(self) -> bool {
        self == Self::DryRun
    }
}

/// Inputs, and the backend with the credentials and the proxy that belong to them. To go back to
/// earlier inputs, reconcile with the earlier value.
#[derive(Clone)]
pub struct Discovered<B> {
    pub inputs: Inputs,
    pub backend: B,
}

impl<B: Backend + Clone> Discovered<B> {
    pub fn config(&self) -> Result<&Config> {
        self.inputs.config.as_ref().ok_or_else(not_joined)
    }

    pub fn node_name(&self) -> Result<&str> {
        Ok(&self.inputs.profile.as_ref().ok_or_else(not_joined)?.node_name)
    }

    #[must_use]
    pub fn with_inputs(&self, inputs: Inputs) -> Self {
        Self { inputs, backend: self.backend.clone() }
    }

    /// The same machine with other versions and settings.
    pub fn pinned_to(&self, pins: &Pins) -> Result<Self> {
        let mut cluster = pins.cluster.clone();
        // The CA and the addresses may have changed since the pins were taken.
        if let Some(now) = self.backend.ledger().read(|ledger| ledger.cluster.clone())
            && now.connection.endpoint == cluster.connection.endpoint
        {
            cluster.connection.ca = now.connection.ca;
            cluster.connection.tunnelled = now.connection.tunnelled;
        }
        let mut inputs = Inputs {
            config: Some(saved_config::of_pins(pins)?),
            release: Some(pins.release.clone()),
            runtime: Some(pins.runtime.clone()),
            cluster: Some(cluster),
            ..self.inputs.clone()
        };
        inputs.facts.containerd_fragments.clone_from(&pins.containerd_fragments);
        Ok(self.with_inputs(inputs))
    }
}
