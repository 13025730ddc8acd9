//! Puts a running sandbox together.

use super::activity::Activity;
use super::disk_reserve::ReserveGuard;
use super::jobs::JobTracker;
use super::lockfile_packages;
use super::moved_folders::FolderTracker;
use super::port_forward::PortForwarder;
use super::settings::{LiveSettings, Settings};
use super::{Supervisor, audit, host_sync};
use crate::driver::ports;
use crate::file_ops::delete_or_warn;
use crate::machine::boot::{Machine, Processes, VmConfig};
use crate::machine::boot_strategy::{BootSources, Started};
use crate::machine::console::Console;
use crate::machine::warm_cache::WarmStage;
use crate::model::limits::Usage;
use crate::model::run::{Pids, Run};
use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use crate::model::{changes, disk, usage};
use crate::rpc::SupervisorConfig;
use anyhow::Result;
use sbx_audit::Recorder;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_protocol::{Request, Root};
use sbx_proxy::{CertAuthority, Counters, Proxy, Records, Summary};
use sbx_workspace::changes::EventTail;
use sbx_workspace::watch::Watcher;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

pub struct Running {
    pub(super) supervisor: Arc<Supervisor>,
    pub processes: Processes,
    pub listening: JoinHandle<()>,
    pub notices: Vec<String>,
}

/// Keeps its cause out of the log, since that may quote the user's files.
#[derive(Debug)]
pub struct InvalidSettings(pub anyhow::Error);

impl fmt::Display for InvalidSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its settings cannot be loaded; `sbx start` says why")
    }
}

impl std::error::Error for InvalidSettings {}

pub async fn start(env: &Env, sandbox: &Sandbox, config: SupervisorConfig, console: &Console) -> Result<Running> {
    let began = Instant::now();
    sbx_base::disk_reserve::configure(config.disk_reserve);
    let SupervisorConfig {
        home,
        engine,
        defaults,
        git,
        scan_context,
        caller_secrets,
        warm_cache,
        cannot_restore,
        follow_owner,
        audit,
        packages,
        ..
    } = config;
    let live = LiveSettings::new(home.clone(), sandbox.clone(), defaults.registries.clone(), caller_secrets);
    let live = Arc::new(live.map_err(InvalidSettings)?);
    let Settings { spec, guest_config, access, .. } = live.current();
    // A port that is taken is reported before the boot.
    if !spec.fixed_ports().is_empty() {
        let (store, sandbox, spec) = (Store::new(&home), sandbox.clone(), spec.clone());
        tokio::task::spawn_blocking(move || ports::check_free(&store, &sandbox, &spec)).await??;
    }
    let direct = spec.direct_shares();
    direct.iter().try_for_each(|share| share.check(&home).and_then(|()| share.check_file_system()))?;
    let folder_tracker = Arc::new(FolderTracker::new(sandbox, &spec)?);
    let mut watcher = Watcher::new(&sandbox.changes_folder(), &direct, spec.guard_settings(), scan_context)?;
    let watcher = tokio::task::spawn_blocking(move || watcher.find_hidden().map(|()| watcher));
    let file_events = EventTail::open(&sandbox.changes_folder())?;
    let locked = Arc::new(lockfile_packages::of(sandbox));
    locked.follow(&access.policy.packages);
    let audit = Recorder::new(sbx_audit::Log::new(&home), sandbox.name.as_str(), audit);
    let events = audit::start_events(sandbox, &spec, engine.kind())?;
    audit.record_all(events.into_iter().chain(audit::rule_change_event(&Default::default(), &access)));
    let authority = CertAuthority::open(&sandbox.folder.join("ca.json"))?;
    let (mut common, mut own) = defaults.guest_files(sandbox.name.as_str(), &authority);
    common.files.extend(defaults.user_files());
    own.files.extend(guest_config.files.iter().cloned().chain(git.files()));
    let log = Counters::from(Summary::load(&sandbox.log_path())?.unwrap_or_default());
    let lock_files = locked.clone();
    let mut used_before = usage::load(sandbox)?;
    let records = Records {
        log,
        tokens: used_before.tokens.into(),
        audit: audit.into(),
        cache: Some(packages),
        is_locked: Some(Arc::new(move |name| lock_files.has(name))),
    };
    let source = live.clone();
    let proxy = Proxy::new(
        Some(sandbox.name.to_string()),
        Box::new(move || source.access()),
        authority,
        &sbx_net::HostNetwork::with_roots(defaults.roots(), env)?,
        records,
    )?;
    if !std::mem::take(&mut used_before.reached).is_empty() {
        Usage::save(&used_before, &sandbox.usage_path())?;
    }
    let [most_written, most_sent] = spec.limits.left(&used_before);
    proxy.meter().limit(most_sent);
    let vm_config = VmConfig {
        engine: &engine,
        size: spec.size(),
        image: &sandbox.image(),
        root: Root::Sandbox,
        writable: &sandbox.disk(),
        disk_work: disk::pending_work(sandbox),
        shares: &changes::served_shares(sandbox, &spec)?,
        changes: sandbox.changes_folder(),
        most_written,
        hostname: sandbox.name.as_str(),
        common,
        own,
        proxy: Some(proxy.clone()),
        console,
    };
    // With no roots, the guest has no section to which its own could be added.
    if vm_config.common.roots.is_empty() {
        disk::initialize(sandbox)?;
    }
    let is_new = sandbox.unused_mark().exists();
    let stage = if is_new { WarmStage::Provisioned } else { WarmStage::KernelOnly };
    let own = sandbox.memory_snapshot();
    if let Some(reason) = &cannot_restore
        && own.check_compatible(&vm_config.compat_key()?).is_ok()
    {
        let name = &sandbox.name;
        let hint = format!("`sbx prepare` checks again; `sbx stop {name}` ends its programs, and keeps its files");
        return Err(hinted(format!("{name} stays paused, since {reason}"), hint));
    }
    let Started { machine, has_resumed, mut notices } =
        vm_config.start(BootSources { own: Some(own), warm_cache, stage }).await?;
    if let Some(problem) = proxy.audit.problem() {
        notices.push(format!("{} has no network until this is corrected: {problem}", sandbox.name));
    }
    notices.extend(git.signing(access.ssh_agent.as_deref()).await.and_then(|signing| signing.notice()));
    let Machine { guest, listening, processes, controls } = machine;
    // Freeing it takes a while, for which a command that stops the sandbox need not wait. So it goes with this process.
    std::mem::forget(controls.ram.file.try_clone());
    if is_new {
        // Nobody wants the disk of a throw-away sandbox after a power cut, unless a clone is on it.
        if !follow_owner || spec.clone.is_some() {
            std::fs::File::open(sandbox.disk())?.sync_all()?;
        }
        // Saving `run.json` makes this last.
        std::fs::remove_file(sandbox.unused_mark())?;
    }
    if !has_resumed {
        delete_or_warn(&sandbox.startup_mark());
    }
    if vm_config.disk_work.is_some() && !has_resumed {
        disk::set_pending_work(sandbox, None)?;
    }
    let watcher = watcher.await??;
    if !direct.is_empty() {
        guest.ask(&watcher.guest_only()).await?;
    }
    if let Some(files) = watcher.ignore_files() {
        guest.ask(&Request::Edit(files)).await?;
    }
    host_sync::follow_host(sandbox, &spec, watcher, guest.clone());
    let activity = Activity::new();
    let supervisor = Arc::new(Supervisor {
        sandbox: sandbox.clone(),
        tracker: JobTracker::new(sandbox.clone(), guest.clone(), activity.clone(), proxy.audit.clone(), has_resumed)?,
        file_events: file_events.into(),
        locked,
        saved_network_log: proxy.log.summary().into(),
        console: console.clone(),
        controls: controls.into(),
        compat_key: vm_config.compat_key()?,
        gate: Default::default(),
        shutdown: Default::default(),
        is_owned: follow_owner,
        cannot_restore,
        guest_edits: guest_config.files.clone().into(),
        port_forwarder: PortForwarder::new().into(),
        run_began: Instant::now()
            .checked_sub(Duration::from_secs(used_before.seconds))
            .filter(|_| has_resumed)
            .unwrap_or(Instant::now())
            .into(),
        is_timed_out: false.into(),
        store: Store::new(&home),
        reserve_guard: ReserveGuard::new(sandbox, &processes.vm, has_resumed)?,
        live,
        git,
        proxy,
        guest,
        activity,
        folder_tracker,
        tokens_before_run: used_before.tokens_before_run.into(),
        used_before,
    });
    notices.extend(supervisor.forward_ports().await?);
    let pids = Pids { supervisor: std::process::id(), vm: processes.vm.id(), file_server: processes.file_server.id() };
    Run { backend: engine.kind(), started: Timestamp::now().to_string(), pids, registries: defaults.registries }
        .save(&sandbox.run_path())?;
    tracing::debug!("the start took {} ms in all", began.elapsed().as_millis());
    Ok(Running { supervisor, processes, listening, notices })
}
