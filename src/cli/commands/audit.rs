//! `sbx audit`.

use sbx_sandbox::client;
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Ui;
use crate::parse;
use sbx_audit::{Decision, Filter, Kind, Record};
use sbx_base::error::{Hinted, hinted};
use sbx_base::progress::Progress;
use sbx_base::text::count;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_net::Pattern;
use sbx_sandbox::{Name, Store};

/// In characters, in the text form.
const MAX_COMMAND: usize = 400;

/// Show what happened in sandboxes, removed ones too
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    filter_args: FilterArgs,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    /// Keep printing new records
    #[arg(short, long)]
    follow: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check that no record was edited, removed, reordered or cut off. Exits with 1 if one was
    Verify {
        /// Only this sandbox [default: all]
        #[arg(value_parser = parse::<Name>)]
        name: Option<Name>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write the records as JSON Lines, for a SIEM
    Export {
        #[command(flatten)]
        filter_args: FilterArgs,
        /// Write them to this new file [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Ignored: the output is always JSON
        #[arg(long, hide = true)]
        json: bool,
    },
}

#[derive(clap::Args)]
struct FilterArgs {
    /// Only this sandbox [default: all]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Only records of these kinds
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    kind: Vec<Kind>,
    /// Only those with these decisions
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    decision: Vec<Decision>,
    /// Only those about this host, *.domain or **.domain
    #[arg(long, value_parser = parse::<Pattern>)]
    host: Option<Pattern>,
    /// Only those from this time on, such as 2h, 2030-01-31 or 2030-01-31T17:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those up to this time, written as for --since
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let exact = text.parse().or_else(|_| format!("{}T00:00:00Z", text.trim()).parse());
    exact
        .or_else(|_| text.parse::<HumanDuration>().map(Timestamp::before))
        .map_err(|_| "it is neither a time, a date nor an age such as 2h")
}

/// Fails for a name that never had a log, and makes running sandboxes flush theirs.
pub fn prepare(store: &Store, name: Option<&Name>) -> Result<()> {
    let Some(name) = name else {
        client::announce_change(store);
        return Ok(());
    };
    let known = store.audit.names();
    if let Some(sandbox) = store.find(name) {
        client::status(&sandbox);
    } else if !known.contains(&name.to_string()) {
        let meant = sbx_base::text::near_miss(name.as_str(), known.iter().map(String::as_str));
        return Err(hinted(
            format!("there is no sandbox named {name}, and no log of one"),
            meant.unwrap_or("sbx audit --kind lifecycle"),
        ));
    }
    Ok(())
}

impl FilterArgs {
    fn filter(self, store: &Store) -> Result<Filter> {
        prepare(store, self.name.as_ref())?;
        let Self { name, kind, decision, host, since, until } = self;
        Ok(Filter {
            sandbox: name.map(|name| name.to_string()),
            kinds: kind,
            decisions: decision,
            hosts: host,
            since,
            until,
        })
    }
}

/// The record's fields on one line, quoted so that no value can pass for two. A command comes last.
fn details(record: &Record) -> String {
    let field = |(key, value): (String, Value)| match value {
        Value::String(text) if !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"') => {
            format!(" {key}={text}")
        }
        other => format!(" {key}={other}"),
    };
    let mut fields = record.details();
    let Some(command) = record.command_line() else { return fields.into_iter().map(field).collect() };
    fields.retain(|key, value| !["command", "program"].contains(&key.as_str()) && *value != false);
    fields.into_iter().map(field).collect::<String>() + &format!(" $ {}", shorten(command))
}

fn shorten(command: String) -> String {
    match command.char_indices().nth(MAX_COMMAND) {
        Some((end, _)) => format!("{}... (--json has more)", &command[..end]),
        None => command,
    }
}

fn line(record: &Record) -> String {
    let [kind, decision] =
        [format!("{:?}", record.kind), format!("{:?}", record.decision)].map(|word| word.to_lowercase());
    let decision = if record.decision == Decision::Note { "" } else { &decision };
    let time = record.time.get(..19).unwrap_or_default();
    let source = if record.source == "guest" { " (says the guest)" } else { "" };
    format!("{time}Z {} {decision:5} {kind} {}{source}{}", record.sandbox, record.action, details(record))
        .replace('\n', " ")
}

fn verify(ui: &Ui, store: &Store, name: Option<Name>, json: bool) -> Result<u8> {
    let report = store.audit.verify(name.as_ref().map(Name::as_str))?;
    if report.ok && name.is_some() {
        prepare(store, name.as_ref())?;
    }
    if json {
        ui.json(&report)?;
        return Ok(u8::from(!report.ok));
    }
    for finding in &report.findings {
        let what = if finding.is_tampering() { "TAMPERED" } else { "torn by a crash" };
        ui.line(format_args!(
            "{what}: the log of {}: {} ({})",
            finding.sandbox,
            finding.detail,
            serde_json::json!(finding.fault).as_str().unwrap_or_default()
        ))?;
    }
    let verdict = if report.ok { "ok" } else { "FAILED" };
    ui.line(format_args!("{verdict}: {} in {}", count(report.records as usize, "record"), count(report.logs, "log")))?;
    if report.ok {
        ui.notice("this does not rule out a change by someone who can read your files, since the key is among them");
    }
    Ok(u8::from(!report.ok))
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let store = crate::store()?;
    let json = |record: Record| sbx_base::text::harmless_json(record.line);
    match args.command {
        Some(Command::Verify { name, json }) => return verify(ui, &store, name, json),
        Some(Command::Export { filter_args, output: None, .. }) => {
            store.audit.reader(filter_args.filter(&store)?).read(|record| ui.line(json(record)))?
        }
        Some(Command::Export { filter_args, output: Some(path), .. }) => {
            let mut reader = store.audit.reader(filter_args.filter(&store)?);
            let failed = || format!("cannot write {}", path.display());
            let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(&path);
            let mut file = BufWriter::new(
                file.with_context(failed).hint("a file that does not exist yet, in a folder that does")?,
            );
            reader.read(|record| writeln!(file, "{}", json(record)).with_context(failed))?;
            file.flush().with_context(failed)?;
        }
        None => {
            let mut reader = store.audit.reader(args.filter_args.filter(&store)?);
            loop {
                reader.read(|record| ui.line(if args.json { json(record) } else { line(&record) }))?;
                if !args.follow {
                    break;
                }
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }
    Ok(0)
}
