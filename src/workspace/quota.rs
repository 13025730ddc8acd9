//! Limits how much a guest writes to its shares.

/// Bytes written to the shares since the file server started.
#[derive(Clone, Copy)]
pub struct Quota {
    pub used: u64,
    pub most: u64,
    pub has_refused: bool,
}

impl Quota {
    pub(crate) fn of(most: u64) -> Self {
        Self { used: 0, most, has_refused: false }
    }

    /// A higher limit clears the refusal.
    pub(crate) fn set_limit(&mut self, most: u64) {
        self.has_refused &= most <= self.most;
        self.most = most;
    }

    pub(crate) fn spend(&mut self, bytes: u64) -> rustix::io::Result<()> {
        let Some(used) = self.used.checked_add(bytes).filter(|used| *used <= self.most) else {
            self.has_refused = true;
            return Err(rustix::io::Errno::DQUOT);
        };
        self.used = used;
        Ok(())
    }
}
