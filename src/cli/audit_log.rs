//! Records the user's own actions in the audit log.

use crate::{Ui, store};
use sbx_base::progress::Progress;
use sbx_sandbox::Name;

/// With no `sandbox`, the events concern all of them. A broken log is reported, but does not fail the command.
pub fn record(ui: &Ui, sandbox: Option<&Name>, events: impl IntoIterator<Item = sbx_audit::Event>) {
    let name = sandbox.map_or(sbx_audit::ALL, Name::as_str);
    let events = Vec::from_iter(events);
    if events.is_empty() {
        return;
    }
    if let Err(error) = store().and_then(|store| store.audit.record(name, &events)) {
        ui.notice(&format!("this is not recorded: {}", sbx_base::error::causes(&error)));
    }
}
