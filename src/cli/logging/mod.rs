//! Sets up `tracing` and the panic hook, for each kind of process.
//!
//! Only sbx's own crates are ever logged, since libraries log headers and bodies.

mod rate_limit;

use anyhow::Result;
use rate_limit::RateLimit;
use sbx_base::error::hinted;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::panic::PanicHookInfo;
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub const VARIABLE: &str = "SBX_LOG";
/// Of a message, in characters.
const MAX_LENGTH: usize = 2000;

static RATE_LIMIT: LazyLock<RateLimit> = LazyLock::new(RateLimit::default);

/// Writes each event to standard error, as one line that is safe to print.
enum Lines {
    Command,
    /// Its standard error is the sandbox's system log, which a guest must not be able to flush out.
    Supervisor,
    /// The supervisor adds the time.
    Confined,
}

/// A word that is no level is read as a crate's name, so one that is not sbx's is a mistake too.
fn parse_filter(filter: &str) -> Result<Targets> {
    let parsed = filter.replace(' ', "").parse::<Targets>().ok();
    parsed.filter(|targets| targets.iter().all(|(target, _)| is_ours(target))).ok_or_else(|| {
        let hint = "error, warn, info, debug or trace, or a list such as info,sbx_proxy=debug";
        hinted(format!("{VARIABLE} is `{filter}`, which is not a filter"), hint)
    })
}

/// With no filter, nothing is logged.
pub fn init_command(filter: Option<&str>) -> Result<()> {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        write_line("This is a bug in sbx. Please report it, with the file from `sbx doctor --report FILE`.");
    }));
    if let Some(filter) = filter {
        install(Lines::Command, parse_filter(filter)?);
    }
    Ok(())
}

/// It logs at `info` whatever the filter says, which can only add to that.
pub fn init_supervisor(filter: Option<&str>) {
    // The command that started it has refused a filter that does not parse.
    let asked = filter.and_then(|filter| parse_filter(filter).ok()).unwrap_or_default();
    let at_least_info = |level: LevelFilter| level.max(LevelFilter::INFO);
    let targets = Targets::new()
        .with_default(at_least_info(asked.default_level().unwrap_or(LevelFilter::INFO)))
        .with_targets(asked.iter().map(|(target, level)| (target, at_least_info(level))));
    install(Lines::Supervisor, targets);
    std::panic::set_hook(Box::new(log_panic));
}

/// Accounts for the skipped lines that no later line has.
pub fn finish_supervisor() {
    let skipped = RATE_LIMIT.unreported();
    if skipped > 0 {
        tracing::info!("{skipped} more lines were left out");
    }
}

pub fn init_confined(level: LevelFilter) {
    install(Lines::Confined, Targets::new().with_default(level.max(LevelFilter::WARN)));
    std::panic::set_hook(Box::new(log_panic));
}

fn install(lines: Lines, targets: Targets) {
    let most_verbose = targets.iter().map(|(_, level)| level).chain(targets.default_level()).max();
    let filter = filter_fn(move |event| is_ours(event.target()) && targets.would_enable(event.target(), event.level()));
    let filter = filter.with_max_level_hint(most_verbose.unwrap_or(LevelFilter::OFF));
    // It fails only if there is one already.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(lines));
}

fn is_ours(target: &str) -> bool {
    target.starts_with("sbx")
}

fn log_panic(panic: &PanicHookInfo<'_>) {
    let place = panic.location().map(ToString::to_string).unwrap_or_default();
    let message = match panic.payload().downcast_ref::<&'static str>() {
        Some(literal) => literal,
        None => without_values(panic.payload_as_str().unwrap_or_default()),
    };
    tracing::error!("panicked at {place}: {message}");
}

/// The start of a formatted panic message. The rest quotes a value, which may be a secret.
fn without_values(message: &str) -> &str {
    let quoted = message.find(['"', '`', '\'', ':', '{', '[', ';']).unwrap_or(message.len());
    &message[..quoted]
}

/// One line of bounded length, whatever a guest has put into it.
fn escape(message: &str) -> String {
    let mut line = String::from_iter(message.chars().take(MAX_LENGTH));
    if line.len() < message.len() {
        line.push_str("...");
    }
    sbx_base::text::printable(&line.replace('\n', "\\n"))
}

fn write_line(line: &str) {
    // There is nowhere else to say that the log cannot be written.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let level = metadata.level();
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // A string takes anything.
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let mut line = format!("{level:5} {}: {}", metadata.target(), escape(&message));
        // Whoever asks for `debug` wants all of it.
        if matches!(self, Self::Supervisor) && *level <= Level::INFO {
            match RATE_LIMIT.admit(metadata.callsite(), &line, Instant::now()) {
                None => return,
                Some(0) => {}
                Some(skipped) => line += &format!(" ({skipped} lines like this were left out)"),
            }
        }
        match self {
            Self::Confined => write_line(&line),
            _ => write_line(&format!("{} {line}", humantime::format_rfc3339_millis(SystemTime::now()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_text_cannot_forge_a_line_or_reach_the_terminal() {
        let line = escape("a\n2030 ERROR forged\r\x1b[2J");
        assert!(line.starts_with("a\\n2030 ERROR forged") && !line.contains(char::is_control), "{line:?}");
    }

    #[test]
    fn a_long_message_is_cut() {
        assert_eq!(escape(&"é".repeat(5000)), "é".repeat(MAX_LENGTH) + "...");
    }

    #[test]
    fn a_panic_message_loses_the_value_that_it_quotes() {
        let message_of = |fail: fn()| *std::panic::catch_unwind(fail).unwrap_err().downcast::<String>().unwrap();
        let unwrapped = message_of(|| std::hint::black_box(Err::<(), _>("canary")).unwrap());
        let sliced = message_of(|| _ = &std::hint::black_box("écanary")[1..]);
        let past_the_end = message_of(|| _ = &std::hint::black_box("canary")[..9]);
        for message in [unwrapped, sliced, past_the_end] {
            let kept = without_values(&message);
            assert!(message.contains("canary") && !kept.contains("canary") && !kept.is_empty(), "{message}");
        }
    }

    #[test]
    fn a_filter_that_does_not_parse_is_refused() {
        assert!(parse_filter("info, sbx_proxy=debug").is_ok());
        for filter in ["sbx_proxy=loud", "warning", "hyper=debug"] {
            assert!(parse_filter(filter).is_err(), "{filter}");
        }
    }
}
