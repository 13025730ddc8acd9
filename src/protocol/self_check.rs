//! What host and guest agree on while the host checks itself.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// On each vCPU in turn.
pub const TIMER_SLEEP: Duration = Duration::from_millis(50);
/// In the first share, the host's file and the guest's copy. The round's number follows each name.
pub const SHARE_FILES: [&str; 2] = ["from-host-", "from-guest-"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Timers,
    Disk,
    Share,
}

/// Each page of it differs from the others, and from those of the other rounds.
pub fn pattern(round: u8) -> Vec<u8> {
    (0..1_u64 << 15).flat_map(|index| (index << 8 | u64::from(round)).to_le_bytes()).collect()
}
