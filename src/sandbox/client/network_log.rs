//! Reads what a sandbox was allowed and refused on the network.

use super::connection::attached;
use crate::model::name::Name;
use crate::model::store::Store;
use anyhow::Result;
use sbx_base::versioned_file::Format;
use sbx_proxy::Summary;

/// What the sandbox of this name asked for, or else the last one that had the name.
pub fn read_network_log(store: &Store, name: &Name) -> Result<Summary> {
    if store.find(name).is_none()
        && let Some(kept) = Summary::load(&store.logs.join(format!("{name}.json")))?
    {
        return Ok(kept);
    }
    let sandbox = store.get(name)?;
    // Asking makes a running one write out its latest.
    attached(&sandbox);
    Ok(Summary::load(&sandbox.log_path())?.unwrap_or_default())
}
