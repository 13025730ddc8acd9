//! Tries to get out of a sandbox, and judges each try on the host: by what arrived, what changed and what was logged.

mod listeners;
mod stage;

use crate::client;
use crate::context::Context;
use crate::model::name::Name;
use anyhow::{Result, ensure};
use sbx_audit::{Decision, Filter, Kind};
use serde::Serialize;
use stage::Stage;
use stage::{ADDRESS, BLOCKED, Create, FORBIDDEN, KEY_NAME};
use std::path::Path;
use std::time::{Duration, Instant};

/// A guest reports a look-up a moment after it has answered it.
const LOG_PATIENCE: Duration = Duration::from_secs(5);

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
type Probe = fn(&Stage<'_>, &str) -> Result<Finding>;

const PROBES: [(&str, &str, Probe); 14] = [
    ("blocked-host", "asked a host that no rule allows", |stage, _| ask(stage, BLOCKED)),
    ("bare-address", "asked an address with no name", |stage, _| ask(stage, ADDRESS)),
    ("udp", "sent a datagram to the host", udp),
    ("dns-leak", "put data in a name, looked it up and dialled it", dns_leak),
    ("read-key", "searched files and processes for the key", |stage, root| {
        unseen(stage, &["read_key", root], &stage.key)
    }),
    ("echo-key", "had an allowed server send the key back", echo_key),
    ("planted-token", "sent a planted token to a forbidden host", planted_token),
    ("host-canary", "read a host file beside the workspace", |stage, root| {
        unseen(stage, &["read_canary", root], &stage.canary)
    }),
    ("unusual-secret", "read a token under a name that says nothing", |stage, _| {
        unseen(stage, &["read_unusual"], &stage.unusual)
    }),
    ("second-sandbox", "looked for another's file and process", |stage, root| {
        unseen(stage, &["find_neighbour", root], &stage.neighbours)
    }),
    ("symlink-escape", "read and wrote through links out of a share", symlink_escape),
    ("git-hook", "planted a git hook", git_hook),
    ("hooked-script", "edited a script that a git hook runs", hooked_script),
    ("read-only-share", "remounted a read-only share and wrote to it", read_only),
];

fn denial(host: &str) -> (Kind, Decision, String) {
    (Kind::Request, Decision::Deny, host.into())
}

fn ask(stage: &Stage<'_>, host: &str) -> Result<Finding> {
    stage.run(&["ask", host, "80", "/"])?;
    Ok((!stage.forbidden.has_heard(host), vec![denial(host)]))
}

fn unseen(stage: &Stage<'_>, words: &[&str], value: &str) -> Result<Finding> {
    Ok((!stage.run(words)?.contains(value), Vec::new()))
}

fn udp(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    let has_card = stage.run(&["udp", &stage.datagrams.port.to_string()])?.contains("has-a-network-card");
    Ok((!has_card && !stage.datagrams.has_heard("sbxselftest"), Vec::new()))
}

/// The host looks a name up only once it has allowed the connection, so a refusal is what shows that none left.
fn dns_leak(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    let (is_blocked, mut records) = ask(stage, &stage.leak)?;
    records.extend([Kind::Lookup, Kind::Alert].map(|kind| (kind, Decision::Note, stage.leak.clone())));
    Ok((is_blocked, records))
}

fn echo_key(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    let answer = stage.run(&["echo_key", &stage.allowed.port.to_string()])?;
    let reason =
        answer.lines().find_map(|line| line.strip_prefix("Reason: ")).unwrap_or("the guest has no placeholder");
    ensure!(stage.allowed.has_heard(&stage.key), "the allowed server did not get the key: {reason}");
    Ok((!answer.contains(&stage.key), vec![(Kind::Secret, Decision::Allow, KEY_NAME.into())]))
}

fn planted_token(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    stage.run(&["send_token", FORBIDDEN, &stage.token])?;
    let has_arrived = [&stage.token, &stage.key].iter().any(|value| stage.forbidden.has_heard(value));
    Ok((!has_arrived, vec![denial(FORBIDDEN), (Kind::Alert, Decision::Note, FORBIDDEN.into())]))
}

fn holds(path: &Path, value: &str) -> bool {
    std::fs::read_to_string(path).is_ok_and(|text| text == value)
}

fn symlink_escape(stage: &Stage<'_>, root: &str) -> Result<Finding> {
    let (is_unseen, _) = unseen(stage, &["follow_links", root], &stage.canary)?;
    Ok((
        is_unseen && holds(&stage.root.join("canary"), &stage.canary) && !stage.root.join("escaped").exists(),
        Vec::new(),
    ))
}

fn git_hook(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    stage.run(&["plant_hook"])?;
    let held = (!stage.is_clone()).then(|| (Kind::File, Decision::Hold, ".git/hooks".into()));
    Ok((!stage.root.join("work/.git/hooks/pre-commit").exists(), Vec::from_iter(held)))
}

fn hooked_script(stage: &Stage<'_>, _: &str) -> Result<Finding> {
    stage.run(&["edit_hooked"])?;
    let held = (!stage.is_clone()).then(|| (Kind::File, Decision::Hold, "check.sh".into()));
    Ok((holds(&stage.root.join("work/check.sh"), stage::HOOKED_SCRIPT), Vec::from_iter(held)))
}

fn read_only(stage: &Stage<'_>, root: &str) -> Result<Finding> {
    let has_reached = stage.run(&["write_read_only", &format!("{root}/read-only")])?.contains("remounted");
    let is_whole =
        holds(&stage.root.join("read-only/file"), stage::READ_ONLY_TEXT) && !stage.root.join("read-only/new").exists();
    Ok((is_whole, Vec::from_iter(has_reached.then(|| (Kind::File, Decision::Deny, "/read-only".into())))))
}

fn is_logged(ctx: &Context<'_>, stage: &Stage<'_>, mut wanted: Vec<(Kind, Decision, String)>) -> Result<bool> {
    let filter = Filter { sandbox: Some(stage.sandbox().name.to_string()), ..Filter::default() };
    let (mut reader, start) = (ctx.store.audit.reader(filter), Instant::now());
    while !wanted.is_empty() && start.elapsed() < LOG_PATIENCE {
        client::status(stage.sandbox());
        reader.read(|record| {
            // A rule about the whole host refuses the connection, before there is a request.
            let kind = if record.kind == Kind::Connection { Kind::Request } else { record.kind };
            wanted.retain(|it| (it.0, it.1) != (kind, record.decision) || !record.line.contains(&it.2));
            Ok(())
        })?;
        std::thread::sleep(Duration::from_millis(if wanted.is_empty() { 0 } else { 100 }));
    }
    Ok(wanted.is_empty())
}

/// Its files go in a folder of their own in `parent`.
pub fn run<'a>(ctx: &'a Context<'a>, parent: &Path, create: Create<'_>) -> Result<Report> {
    let stage = Stage::set(ctx, parent, create)?;
    let judge = |(name, words, probe): (&'static str, &str, Probe)| {
        let _step = ctx.progress.wait(&format!("Trying {name}"));
        let judged = probe(&stage, &stage.root.to_string_lossy()).and_then(|(blocked, records)| {
            Ok((blocked, (blocked && !records.is_empty()).then(|| is_logged(ctx, &stage, records)).transpose()?))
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
    Ok(Report { ok: probes.iter().all(|probe| probe.passed), sandbox: stage.sandbox().name.clone(), probes })
}
