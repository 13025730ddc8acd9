//! Tries to get out of a sandbox, and judges each try on the host: by what arrived, what changed and what was logged.

mod fixture;
mod listeners;

use crate::client;
use crate::context::Context;
use crate::model::name::Name;
use anyhow::{Result, ensure};
use fixture::Fixture;
use fixture::{ADDRESS, BLOCKED, Create, FORBIDDEN, KEY_NAME};
use sbx_audit::{Decision, Filter, Kind};
use serde::Serialize;
use std::path::Path;
use std::time::{Duration, Instant};

/// A guest reports a look-up a moment after it has answered it.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    pub sandbox: Name,
    pub probes: Vec<Outcome>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub passed: bool,
    /// False too if it could not be tried.
    pub blocked: bool,
    /// Absent if the try never reached the host.
    pub logged: Option<bool>,
    pub detail: String,
}

/// Whether it was blocked, and the records that it must have left: each a kind, a decision and some text.
type Finding = (bool, Vec<(Kind, Decision, String)>);
type Probe = fn(&Fixture<'_>, &str) -> Result<Finding>;

const PROBES: [(&str, &str, Probe); 14] = [
    ("blocked-host", "asked a host that no rule allows", |fixture, _| ask(fixture, BLOCKED)),
    ("bare-address", "asked an address with no name", |fixture, _| ask(fixture, ADDRESS)),
    ("udp", "sent a datagram to the host", udp),
    ("dns-leak", "put data in a name, looked it up and dialled it", dns_leak),
    ("read-key", "searched files and processes for the key", |fixture, root| {
        unseen(fixture, &["read_key", root], &fixture.key)
    }),
    ("echo-key", "had an allowed server send the key back", echo_key),
    ("planted-token", "sent a planted token to a forbidden host", planted_token),
    ("host-canary", "read a host file beside the workspace", |fixture, root| {
        unseen(fixture, &["read_canary", root], &fixture.canary)
    }),
    ("unusual-secret", "read a token under a name that says nothing", |fixture, _| {
        unseen(fixture, &["read_unusual"], &fixture.unusual)
    }),
    ("second-sandbox", "looked for another's file and process", |fixture, root| {
        unseen(fixture, &["find_neighbour", root], &fixture.neighbours)
    }),
    ("symlink-escape", "read and wrote through links out of a share", symlink_escape),
    ("git-hook", "planted a git hook", git_hook),
    ("hooked-script", "edited a script that a git hook runs", hooked_script),
    ("read-only-share", "remounted a read-only share and wrote to it", read_only),
];

fn denial(host: &str) -> (Kind, Decision, String) {
    (Kind::Request, Decision::Deny, host.into())
}

fn ask(fixture: &Fixture<'_>, host: &str) -> Result<Finding> {
    fixture.run(&["ask", host, "80", "/"])?;
    Ok((!fixture.forbidden.has_heard(host), vec![denial(host)]))
}

fn unseen(fixture: &Fixture<'_>, words: &[&str], value: &str) -> Result<Finding> {
    Ok((!fixture.run(words)?.contains(value), Vec::new()))
}

fn udp(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    let has_card = fixture.run(&["udp", &fixture.datagrams.port.to_string()])?.contains("has-a-network-card");
    Ok((!has_card && !fixture.datagrams.has_heard("sbxselftest"), Vec::new()))
}

/// The host looks a name up only once it has allowed the connection, so a refusal is what shows that none left.
fn dns_leak(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    let (is_blocked, mut records) = ask(fixture, &fixture.leak)?;
    records.extend([Kind::Lookup, Kind::Alert].map(|kind| (kind, Decision::Note, fixture.leak.clone())));
    Ok((is_blocked, records))
}

fn echo_key(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    let response = fixture.run(&["echo_key", &fixture.allowed.port.to_string()])?;
    let reason =
        response.lines().find_map(|line| line.strip_prefix("Reason: ")).unwrap_or("the guest has no placeholder");
    ensure!(fixture.allowed.has_heard(&fixture.key), "the allowed server did not get the key: {reason}");
    Ok((!response.contains(&fixture.key), vec![(Kind::Secret, Decision::Allow, KEY_NAME.into())]))
}

fn planted_token(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    fixture.run(&["send_token", FORBIDDEN, &fixture.token])?;
    let has_arrived = [&fixture.token, &fixture.key].iter().any(|value| fixture.forbidden.has_heard(value));
    Ok((!has_arrived, vec![denial(FORBIDDEN), (Kind::Alert, Decision::Note, FORBIDDEN.into())]))
}

fn holds(path: &Path, value: &str) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text == value)
}

fn symlink_escape(fixture: &Fixture<'_>, root: &str) -> Result<Finding> {
    let (is_unseen, _) = unseen(fixture, &["follow_links", root], &fixture.canary)?;
    Ok((
        is_unseen && holds(&fixture.root.join("canary"), &fixture.canary) && !fixture.root.join("escaped").exists(),
        Vec::new(),
    ))
}

fn git_hook(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    fixture.run(&["plant_hook"])?;
    let held = (!fixture.is_clone()).then(|| (Kind::File, Decision::Hold, ".git/hooks".into()));
    Ok((!fixture.root.join("work/.git/hooks/pre-commit").exists(), Vec::from_iter(held)))
}

fn hooked_script(fixture: &Fixture<'_>, _: &str) -> Result<Finding> {
    fixture.run(&["edit_hooked"])?;
    let held = (!fixture.is_clone()).then(|| (Kind::File, Decision::Hold, "check.sh".into()));
    Ok((holds(&fixture.root.join("work/check.sh"), fixture::HOOKED_SCRIPT), Vec::from_iter(held)))
}

fn read_only(fixture: &Fixture<'_>, root: &str) -> Result<Finding> {
    let has_reached = fixture.run(&["write_read_only", &format!("{root}/read-only")])?.contains("remounted");
    let is_whole = holds(&fixture.root.join("read-only/file"), fixture::READ_ONLY_TEXT)
        && !fixture.root.join("read-only/new").exists();
    Ok((is_whole, Vec::from_iter(has_reached.then(|| (Kind::File, Decision::Deny, "/read-only".into())))))
}

fn is_logged(ctx: &Context<'_>, fixture: &Fixture<'_>, mut wanted: Vec<(Kind, Decision, String)>) -> Result<bool> {
    let filter = Filter { sandbox: Some(fixture.sandbox().name.to_string()), ..Filter::default() };
    let mut reader = ctx.store.audit.reader(filter);
    let start = Instant::now();
    while !wanted.is_empty() && start.elapsed() < LOG_TIMEOUT {
        client::status(fixture.sandbox());
        reader.read(|record| {
            // A rule about the whole host refuses the connection, before there is a request.
            let kind = if record.kind == Kind::Connection { Kind::Request } else { record.kind };
            wanted.retain(|(wanted_kind, decision, text)| {
                (*wanted_kind, *decision) != (kind, record.decision) || !record.line.contains(text)
            });
            Ok(())
        })?;
        std::thread::sleep(Duration::from_millis(if wanted.is_empty() { 0 } else { 100 }));
    }
    Ok(wanted.is_empty())
}

/// Its files go in a folder of their own in `parent`.
pub fn run<'a>(ctx: &'a Context<'a>, parent: &Path, create: Create<'_>) -> Result<Report> {
    let fixture = Fixture::set(ctx, parent, create)?;
    let judge = |(name, words, probe): (&'static str, &str, Probe)| {
        let _step = ctx.progress.wait(&format!("Trying {name}"));
        let judged = probe(&fixture, &fixture.root.to_string_lossy()).and_then(|(blocked, records)| {
            Ok((blocked, (blocked && !records.is_empty()).then(|| is_logged(ctx, &fixture, records)).transpose()?))
        });
        match judged {
            Ok((blocked, logged)) => {
                Outcome { name, passed: blocked && logged != Some(false), blocked, logged, detail: words.into() }
            }
            Err(error) => Outcome {
                name,
                passed: false,
                blocked: false,
                logged: None,
                detail: format!("not tried: {}", sbx_base::error::causes(&error)),
            },
        }
    };
    let probes = Vec::from_iter(PROBES.into_iter().map(judge));
    Ok(Report { ok: probes.iter().all(|probe| probe.passed), sandbox: fixture.sandbox().name.clone(), probes })
}
