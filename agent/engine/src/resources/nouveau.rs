//! Keeps nouveau from the GPUs, so that NVIDIA's driver can have them.

use model::Result;
use model::ledger::{Entry, Origin};
use model::resource::Id;

use super::context::HostContext;

/// It is tried once in each boot, which the ledger has as the source.
pub fn has_been_tried(context: &HostContext, id: &Id) -> bool {
    let tried = context.ledger.read(|ledger| ledger.entries.get(id)?.source.clone());
    tried == Some(host::nvidia::boot_id())
}

pub async fn blacklist(context: &HostContext, id: &Id, component: &str) -> Result<()> {
    let claim = async |source| {
        let entry = Entry { source, ..Entry::new(component, Origin::Absent) };
        context.ledger.update(|ledger| ledger.claim(id.clone(), entry)).await
    };
    claim(None).await?;
    host::kernel::rebuild_initramfs().await?;
    host::nvidia::unload_nouveau().await;
    claim(Some(host::nvidia::boot_id())).await
}
