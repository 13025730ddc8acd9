//! Progress reporting for a server: it never prompts, and drops notices that repeat for each sandbox.

use sbx_base::progress::{Progress, Step};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const MAX_RECENT: usize = 64;

pub struct ServerProgress {
    inner: Arc<dyn Progress + Send>,
    recent: Mutex<VecDeque<String>>,
}

impl ServerProgress {
    pub fn new(inner: Arc<dyn Progress + Send>) -> Self {
        Self { inner, recent: Mutex::default() }
    }
}

impl Progress for ServerProgress {
    fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn Step> {
        self.inner.step(label, bytes)
    }

    fn wait(&self, label: &str) -> Box<dyn Step> {
        self.inner.wait(label)
    }

    fn notice(&self, message: &str) {
        let mut recent = sbx_base::sync::lock(&self.recent);
        let earlier = recent.iter().position(|known| known == message).and_then(|at| recent.remove(at));
        if earlier.is_none() {
            self.inner.notice(message);
        }
        recent.push_front(message.into());
        recent.truncate(MAX_RECENT);
    }
}
