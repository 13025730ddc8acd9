//! The command line: one file per command, and the only place that prints.

#![allow(clippy::disallowed_methods, reason = "this is the crate that reads the environment")]

mod apply;
mod attach;
mod audit;
mod completion;
mod cp;
mod create;
mod df;
mod diff;
mod doctor;
mod env;
mod exec;
mod fetch;
mod fork;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod help;
mod history;
mod inspect;
mod kit;
mod logging;
mod logs;
mod ls;
mod man;
mod mcp;
mod offer;
mod packages;
mod patch;
mod pause;
mod policy;
mod port;
mod prepare;
mod prune;
#[cfg(test)]
mod reference;
mod relink;
mod rm;
mod run;
mod secret;
mod selftest;
mod serve;
mod shelf;
mod snapshot;
mod ssh;
mod start;
mod stats;
mod stop;
mod summary;
mod template;
mod terminal;
mod trash;
mod trust;
mod tui;
mod ui;
mod undo;
mod version;
mod wait;

#[cfg(any(test, feature = "fuzz"))]
pub use terminal::filter::{Filter, Purpose};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use sbx_base::env::Env;
use sbx_base::error::Report;
use sbx_sandbox::model::{folder_ids, jobs};
use sbx_sandbox::{Context, Name, Role, Sandbox, client, supervisor};
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::OnceLock;
use ui::Ui;

pub use logging::init_confined;

/// What `run` and `exec` end with when the fault is sbx's and not the command's.
const OWN_FAILURE: u8 = 125;

/// Run a coding agent in a microVM that sees one folder, a few hosts and none of your keys
#[derive(Parser)]
#[command(name = "sbx", bin_name = "sbx", version, max_term_width = 110, after_help = "Start with: sbx run claude")]
struct Cli {
    /// Log what sbx is doing on stderr. SBX_LOG takes a finer filter
    #[arg(short, long)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Create(create::Args),
    Exec(exec::Args),
    Attach(attach::Args),
    Ssh(ssh::Args),
    Logs(logs::Args),
    Wait(wait::Args),
    #[command(alias = "list")]
    Ls(ls::Args),
    Inspect(inspect::Args),
    Start(start::Args),
    Stop(stop::Args),
    Pause(pause::Pause),
    Resume(pause::Resume),
    Relink(relink::Args),
    Fork(fork::Args),
    Snapshot(snapshot::Args),
    Template(template::Args),
    #[command(alias = "remove")]
    Rm(rm::Args),
    Trash(trash::Args),
    Diff(diff::Args),
    Apply(apply::Args),
    Undo(undo::Args),
    History(history::Args),
    Fetch(fetch::Args),
    #[command(hide = true)]
    UploadPack(fetch::ForGit),
    Cp(cp::Args),
    Policy(policy::Args),
    Secret(secret::Args),
    #[command(alias = "ports")]
    Port(port::Args),
    Trust(trust::Args),
    Kit(kit::Args),
    Mcp(mcp::Args),
    Serve(Box<serve::Args>),
    Audit(audit::Args),
    Packages(packages::Args),
    Selftest(selftest::Args),
    Tui(tui::Args),
    Stats(stats::Args),
    Df(df::Args),
    Prune(prune::Args),
    Prepare(prepare::Args),
    Doctor(doctor::Args),
    Completion(completion::Args),
    Man(man::Args),
    Version(version::Args),
}

static ENV: OnceLock<Env> = OnceLock::new();

fn env() -> &'static Env {
    ENV.get_or_init(env::read)
}

pub fn main() -> ExitCode {
    let first_word = std::env::args_os().skip(1).find(|word| word != "-v" && word != "--verbose").unwrap_or_default();
    if first_word == sbx_sandbox::SUBCOMMAND {
        logging::init_supervisor(env().var(logging::VARIABLE).as_deref());
        supervisor::main(env());
        return ExitCode::SUCCESS;
    }
    let runs_a_command = first_word == "run" || first_word == "exec" || first_word == "attach";
    let parsed = help::lay_out(Cli::command()).try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    let cli = match parsed {
        Ok(cli) => cli,
        Err(usage) if usage.use_stderr() && runs_a_command => {
            print_usage(&usage);
            return OWN_FAILURE.into();
        }
        Err(usage) => return print_usage(&usage).into(),
    };
    let ui = Ui::new();
    let status = match &start_logging(cli.verbose).and_then(|()| dispatch(&ui, cli.command)) {
        Ok(status) => *status,
        Err(error) if error.is::<ui::ReaderLeft>() => terminal::BROKEN_PIPE,
        Err(error) if let Some(usage) = error.downcast_ref::<clap::Error>() => print_usage(usage),
        Err(error) => {
            ui.error(error);
            if runs_a_command { OWN_FAILURE } else { 1 }
        }
    };
    status.into()
}

/// Returns the exit status that goes with it.
fn print_usage(usage: &clap::Error) -> u8 {
    // Its reader may have left.
    let _ = usage.print();
    usage.exit_code() as u8
}

/// `-v` stands for `SBX_LOG=debug`, so a supervisor that this command starts follows it too.
fn start_logging(is_verbose: bool) -> Result<()> {
    let env = ENV.get_or_init(|| {
        let mut env = env::read();
        if is_verbose && env.non_empty(logging::VARIABLE).is_none() {
            env.variables.insert(logging::VARIABLE.into(), "debug".into());
        }
        env
    });
    logging::init_command(env.var(logging::VARIABLE).filter(|filter| !filter.trim().is_empty()).as_deref())
}

fn dispatch(ui: &Ui, command: Command) -> Result<u8> {
    let ctx = || Context::load(env(), ui);
    match command {
        Command::Run(args) => run::run(ui, ctx()?, args),
        Command::Create(args) => create::run(ui, ctx()?, args),
        Command::Exec(args) => exec::run(&ctx()?, args),
        Command::Attach(args) => attach::run(&ctx()?, args),
        Command::Logs(args) => logs::run(ui, args),
        Command::Wait(args) => wait::run(ui, &ctx()?, args),
        Command::Pause(args) => pause::pause(ui, args),
        Command::Resume(args) => pause::resume(ui, &ctx()?, args),
        Command::Relink(args) => relink::run(ui, &ctx()?, args),
        Command::Fork(args) => fork::run(ui, &ctx()?, args),
        Command::Snapshot(args) => snapshot::run(ui, &ctx()?, args),
        Command::Template(args) => template::run(ui, &ctx()?, args),
        Command::Audit(args) => audit::run(ui, args),
        Command::Packages(args) => packages::run(ui, args),
        Command::Selftest(args) => selftest::run(ui, &ctx()?, args),
        Command::Tui(args) => tui::run(args),
        Command::Stats(args) => stats::run(ui, args),
        Command::Df(args) => df::run(ui, &ctx()?, args),
        Command::Prune(args) => prune::run(ui, &ctx()?, args),
        Command::Ls(args) => ls::run(ui, args),
        Command::Inspect(args) => inspect::run(ui, args),
        Command::Start(args) => start::run(ui, &ctx()?, args),
        Command::Stop(args) => stop::run(ui, args),
        Command::Rm(args) => rm::run(ui, args),
        Command::Trash(args) => trash::run(ui, args),
        Command::Diff(args) => diff::run(ui, &ctx()?, args),
        Command::Apply(args) => apply::run(ui, args),
        Command::Undo(args) => undo::run(ui, args),
        Command::History(args) => history::run(ui, args),
        Command::Fetch(args) => fetch::run(ui, &ctx()?, args),
        Command::UploadPack(args) => fetch::serve(&ctx()?, args),
        Command::Cp(args) => cp::run(&ctx()?, args),
        Command::Policy(args) => policy::run(ui, &ctx()?, args),
        Command::Secret(args) => secret::run(ui, &ctx()?, args),
        Command::Port(args) => port::run(ui, &ctx()?, args),
        Command::Trust(args) => trust::run(ui, &ctx()?, args),
        Command::Kit(args) => kit::run(ui, &ctx()?, args),
        Command::Mcp(args) => mcp::run(ui, &ctx()?, args).map(|()| 0),
        Command::Serve(args) => serve::run(ui, *args),
        Command::Ssh(args) => ssh::run(ui, &ctx()?, args),
        Command::Prepare(args) => prepare::run(ui, &ctx()?, args),
        Command::Doctor(args) => doctor::run(ui, args),
        Command::Completion(args) => completion::run(ui, args),
        Command::Man(args) => man::run(ui, args),
        Command::Version(args) => version::run(ui, args),
    }
}

/// Parses an argument, and keeps the error's hint.
fn parse<T: FromStr<Err = anyhow::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| {
        let Report { message, hint } = Report::from(&error);
        sbx_base::text::printable(&format!(
            "{message}{}",
            hint.map(|hint| format!("\n  try: {hint}")).unwrap_or_default()
        ))
    })
}

/// Looking and stopping need no settings, so a broken `config.toml` does not get in their way.
fn store() -> Result<sbx_sandbox::Store> {
    Ok(sbx_sandbox::Store::new(&sbx_base::home::Home::locate(env())?))
}

/// Records what the user has done. With no `sandbox`, that is for all. A broken log does not keep them from it.
fn record(ui: &Ui, sandbox: Option<&Name>, events: impl IntoIterator<Item = sbx_audit::Event>) {
    let (name, events) = (sandbox.map_or(sbx_audit::ALL, Name::as_str), Vec::from_iter(events));
    if let Err(error) =
        store().and_then(|store| if events.is_empty() { Ok(()) } else { store.audit.record(name, &events) })
    {
        sbx_base::progress::Progress::notice(ui, &format!("this is not recorded: {}", sbx_base::error::causes(&error)));
    }
}

/// Names each of the sandbox's folders that has left its path.
fn warn_of_moves(ui: &Ui, sandbox: &Sandbox) {
    // Damaged files must not keep anyone from stopping it.
    for lost in sandbox.spec().and_then(|spec| folder_ids::displaced(sandbox, &spec)).unwrap_or_default() {
        if lost.role != Role::ReadOnly || lost.keeps_from_starting() {
            sbx_base::progress::Progress::notice(ui, &format!("{lost}; try {}", lost.next_step()));
        }
    }
}

/// For the commands that act on a folder's history. They follow a folder that was moved, and fail if none can be found.
fn check_history_folders(ui: &Ui, sandbox: &Sandbox) -> Result<()> {
    let spec = sandbox.spec()?;
    let writable = spec.direct_shares().iter().filter(|share| !share.read_only).count();
    let mut displaced = folder_ids::displaced(sandbox, &spec)?;
    displaced.retain(|lost| lost.role == Role::Writable);
    if let Some(lost) = displaced.first().filter(|_| spec.clone.is_none() && displaced.len() == writable)
        && displaced.iter().all(|lost| lost.moved_to.is_none())
    {
        let copy = format!("`sbx relink {} FOLDER --keep-history`", sandbox.name);
        return Err(sbx_base::error::hinted(
            lost,
            format!("run this in the old folder, wherever it is; or for a copy of it, {copy}"),
        ));
    }
    for lost in displaced {
        let effect =
            if lost.moved_to.is_some() { "this acts on the one that was moved" } else { "its changes are left out" };
        sbx_base::progress::Progress::notice(ui, &format!("{lost}; {effect}"));
    }
    Ok(())
}

/// Refuses to cut off an attached command, unless that is `forced`.
fn check_unused(sandbox: &Sandbox, forced: bool, hint: &str) -> Result<()> {
    if !forced && client::attached(sandbox).is_some_and(|count| count > 0) {
        return Err(sbx_base::error::hinted(format!("{} is in use", sandbox.name), hint));
    }
    Ok(())
}

/// The same, and to end a detached run.
fn check_finished(sandbox: &Sandbox, forced: bool, hint: &str) -> Result<()> {
    if !forced && jobs::has_detached_run(sandbox) {
        return Err(sbx_base::error::hinted(format!("{} has a detached run that has not ended", sandbox.name), hint));
    }
    check_unused(sandbox, forced, hint)
}

/// Does `work` to each, and prints the names for which it succeeded. One failure does not stop the rest.
fn for_each(ui: &Ui, names: &[Name], work: impl Fn(&Sandbox) -> Result<()>) -> Result<u8> {
    let store = store()?;
    Ok(for_each_name(ui, names, |name| work(&store.get(name)?)))
}

/// The same, for names that need not be of live sandboxes.
fn for_each_name(ui: &Ui, names: &[Name], work: impl Fn(&Name) -> Result<()>) -> u8 {
    let mut status = 0;
    for name in names {
        match work(name) {
            Ok(()) => drop(ui.line(name)),
            Err(error) => {
                ui.error(&error);
                status = 1;
            }
        }
    }
    status
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    #[test]
    fn the_definition_is_consistent() {
        crate::Cli::command().debug_assert();
    }

    #[test]
    fn what_help_leaves_out_is_still_taken() {
        for line in ["sbx prune -y", "sbx apply box --yes", "sbx policy deny network a.test --private"] {
            assert!(crate::Cli::try_parse_from(line.split(' ')).is_ok(), "{line}");
        }
    }
}
