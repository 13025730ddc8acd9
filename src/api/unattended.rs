//! Progress for a server, which has nobody to ask and would otherwise repeat itself for each sandbox.

use sbx_base::progress::{Progress, Step};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const REMEMBERED: usize = 64;

pub struct Unattended {
    user: Arc<dyn Progress + Send>,
    said: Mutex<VecDeque<String>>,
}

impl Unattended {
    pub fn new(user: Arc<dyn Progress + Send>) -> Self {
        Self { user, said: Mutex::default() }
    }
}

impl Progress for Unattended {
    fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn Step> {
        self.user.step(label, bytes)
    }

    fn wait(&self, label: &str) -> Box<dyn Step> {
        self.user.wait(label)
    }

    fn notice(&self, message: &str) {
        let mut said = sbx_base::sync::lock(&self.said);
        let earlier = said.iter().position(|known| known == message).and_then(|at| said.remove(at));
        earlier.is_none().then(|| self.user.notice(message));
        said.push_front(message.into());
        said.truncate(REMEMBERED);
    }
}
