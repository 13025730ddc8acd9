//! How long work tells the user about itself without printing.

pub trait Progress: Sync {
    /// Begins a step, which ends when the result is dropped. `bytes` is its size, if known.
    fn step(&self, label: &str, bytes: Option<u64>) -> Box<dyn Step>;

    /// Begins an everyday wait, which is not worth a line in a log.
    fn wait(&self, label: &str) -> Box<dyn Step> {
        self.step(label, None)
    }

    fn notice(&self, message: &str);

    /// `None` without a terminal, where nothing ever prompts.
    fn confirm(&self, _question: &str) -> Option<bool> {
        None
    }
}

pub trait Step: Send + Sync {
    fn advance(&self, bytes: u64);
}

/// Reports nothing.
pub struct Silent;

impl Step for Silent {
    fn advance(&self, _: u64) {}
}

impl Progress for Silent {
    fn step(&self, _: &str, _: Option<u64>) -> Box<dyn Step> {
        Box::new(Self)
    }

    fn notice(&self, _: &str) {}
}
