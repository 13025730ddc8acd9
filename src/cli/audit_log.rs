//! Records the user's own actions in the audit log.

use crate::{Ui, store};
use sbx_base::progress::Progress;
use sbx_sandbox::Name;

/// Records what the user has done. With no `sandbox`, that is for all. A broken log does not keep them from it.
pub fn record(ui: &Ui, sandbox: Option<&Name>, events: impl IntoIterator<Item = sbx_audit::Event>) {
    let (name, events) = (sandbox.map_or(sbx_audit::ALL, Name::as_str), Vec::from_iter(events));
    if let Err(error) =
        store().and_then(|store| if events.is_empty() { Ok(()) } else { store.audit.record(name, &events) })
    {
        ui.notice(&format!("this is not recorded: {}", sbx_base::error::causes(&error)));
    }
}
