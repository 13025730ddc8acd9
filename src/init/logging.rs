//! Writes init's `tracing` events and panics to the guest's console, whose end the host keeps.
//!
//! Init has no spans, so this is far smaller than `tracing-subscriber`.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

struct Console {
    max_level: LevelFilter,
}

pub fn install() {
    // Each byte on the serial port is an exit from the guest, so detail is written only on request.
    let is_verbose = std::env::var_os(sbx_protocol::INIT_VERBOSE).is_some();
    let max_level = if is_verbose { LevelFilter::DEBUG } else { LevelFilter::WARN };
    tracing::subscriber::set_global_default(Console { max_level }).expect("logging is installed only once");
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        tracing::error!("thread {} {panic}", thread.name().unwrap_or("<unnamed>"));
    }));
}

fn format_line(event: &Event<'_>) -> String {
    let mut line = format!("sbx init: {}", event.metadata().level());
    event.record(&mut |field: &Field, value: &dyn Debug| {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(line, " {value:?}"),
            name => write!(line, " {name}={value:?}"),
        };
    });
    line.replace(char::is_control, " ") + "\n"
}

impl Subscriber for Console {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.max_level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.max_level)
    }

    fn event(&self, event: &Event<'_>) {
        // If the console is broken, there is nowhere to say so.
        let _ = std::io::stderr().write_all(format_line(event).as_bytes());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
