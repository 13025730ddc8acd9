//! Lays one source's masks and guest-only paths over another's.

use crate::config::Config;
use crate::create::options::GuardOptions;
use crate::project::EffectiveProject;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_workspace::guard::Settings;

/// Adds each of `new` to `list`, and takes it out of the `opposite` one.
fn move_to(list: &mut Vec<String>, opposite: &mut Vec<String>, new: &[String]) -> Result<()> {
    for pattern in new.iter().map(|pattern| pattern.trim()) {
        if pattern.trim_matches(['/', '.', '!']).is_empty()
            || pattern.split('/').any(|part| part == "..")
            || pattern.len() > 1024
        {
            return Err(hinted(
                format!("`{pattern}` is not a pattern"),
                "a name or a path inside the workspace, such as '*.secret' or /build",
            ));
        }
        opposite.retain(|known| known != pattern);
        if !list.iter().any(|known| known == pattern) {
            list.push(pattern.into());
        }
    }
    Ok(())
}

pub fn apply(options: &GuardOptions, settings: &mut Settings) -> Result<()> {
    settings.guard = options.guard.unwrap_or(settings.guard);
    settings.undo_limit = options.undo_limit.unwrap_or(settings.undo_limit);
    move_to(&mut settings.unmask, &mut settings.mask, &options.unmask)?;
    move_to(&mut settings.mask, &mut settings.unmask, &options.mask)?;
    move_to(&mut settings.share, &mut settings.guest_only, &options.share)?;
    move_to(&mut settings.guest_only, &mut settings.share, &options.guest_only)
}

pub fn of_project(project: &EffectiveProject) -> GuardOptions {
    GuardOptions {
        mask: project.narrowing.mask.clone(),
        guest_only: project.narrowing.guest_only.clone(),
        unmask: project.widening.unmask.clone(),
        share: project.widening.share.clone(),
        ..GuardOptions::default()
    }
}

/// What the config hides, unless the project shows it. That must outlast a project which hides it too.
pub fn kept_from_config(config: &Config, project: &EffectiveProject) -> GuardOptions {
    let without = |list: &[String], shown: &[String]| list.iter().filter(|it| !shown.contains(it)).cloned().collect();
    let mask = without(&config.mask, &project.widening.unmask);
    GuardOptions { mask, guest_only: without(&config.guest_only, &project.widening.share), ..GuardOptions::default() }
}

/// The config's, and then the project's.
pub fn from_settings(config: &Config, project: &EffectiveProject) -> Result<Settings> {
    let of_config = GuardOptions {
        guard: Some(!config.no_guard),
        mask: config.mask.clone(),
        unmask: config.unmask.clone(),
        guest_only: config.guest_only.clone(),
        share: config.share.clone(),
        undo_limit: config.undo_limit,
    };
    let mut settings = Settings { hold: config.hold.clone(), flag: config.flag.clone(), ..Settings::default() };
    apply(&of_config, &mut settings)?;
    apply(&of_project(project), &mut settings)?;
    Ok(settings)
}
