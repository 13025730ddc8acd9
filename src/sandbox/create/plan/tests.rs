//! Which source wins, for each kind of setting.

use super::*;
use crate::project::Trust;
use sbx_base::env::Env;
use sbx_base::home::Home;
use sbx_base::progress::Silent;
use std::fs;

/// The plan for a shell, in a project whose `sbx.toml` is trusted if `is_trusted`.
fn plan(config: &str, project: &str, is_trusted: bool, flags: CreateOptions) -> Plan {
    let root = tempfile::tempdir().unwrap();
    let home = Home::under(&root.path().join("home"));
    let folder = root.path().canonicalize().unwrap().join("project");
    for (folder, name, text) in [(&home.config, "config.toml", config), (&folder, "sbx.toml", project)] {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }
    if is_trusted {
        let file = folder.join("sbx.toml");
        Trust::grant(&home, &file, &PolicySources::shared(&home, Some(&file)).unwrap().project, &[]).unwrap();
    }
    let env = Env::default();
    let ctx = Context::at(home, &env, &Silent).unwrap();
    let flags = CreateOptions { agent: Some("shell".into()), paths: vec![folder.to_str().unwrap().into()], ..flags };
    Plan::resolve(&ctx, &Target::resolve(&ctx, flags).unwrap()).unwrap()
}

const CONFIG: &str = "memory = '600m'\nenv = ['A=config', 'B=config', 'C=config']";
const PROJECT: &str = "memory = '700m'\nenv = ['B=project', 'C=project']";

#[test]
fn a_flag_overrides_the_project() {
    let flags = CreateOptions { memory: Some(Size::mib(800)), ..CreateOptions::default() };
    assert_eq!(plan(CONFIG, PROJECT, true, flags).spec.memory, Size::mib(800));
}

#[test]
fn a_trusted_project_overrides_the_config() {
    assert_eq!(plan(CONFIG, PROJECT, true, CreateOptions::default()).spec.memory, Size::mib(700));
}

#[test]
fn a_project_that_is_not_trusted_widens_nothing() {
    assert_eq!(plan(CONFIG, PROJECT, false, CreateOptions::default()).spec.memory, Size::mib(600));
}

#[test]
fn environment_variables_are_overridden_one_by_one() {
    let flags = CreateOptions { env: [("C".into(), "flag".into())].into(), ..CreateOptions::default() };
    assert_eq!(
        Vec::from_iter(plan(CONFIG, PROJECT, true, flags).spec.env.into_values()),
        ["config", "project", "flag"]
    );
}

#[test]
fn a_flag_takes_back_a_mask_of_the_projects() {
    let mut flags = CreateOptions::default();
    flags.guard.unmask.push("b".into());
    let guard = plan("mask = ['a']", "mask = ['b', 'c']", false, flags).spec.guard;
    assert_eq!((guard.mask, guard.unmask), (vec!["a".to_owned(), "c".into()], vec!["b".to_owned()]));
}

#[test]
fn the_rules_of_the_config_and_the_flags_add_up() {
    let rules = network_rules(None, Path::new(""), &["b.test".parse().unwrap()], &[], &[]).unwrap();
    let plan = plan("deny_network = ['a.test']", "", false, CreateOptions { rules, ..CreateOptions::default() });
    assert_eq!(Vec::from_iter(plan.rules.entries.iter().map(ToString::to_string)), ["deny a.test", "allow b.test"]);
}

/// The spec of a sandbox that was made with `before` and `flags`, for a new guest once the project has become `after`.
fn followed(before: &str, flags: CreateOptions, after: &str) -> Spec {
    let mut spec = plan("", before, true, flags).spec;
    let root = tempfile::tempdir().unwrap();
    // Its first folder has gone with the plan.
    spec.workspaces[0] = sbx_workspace::Share::parse(root.path().to_str().unwrap()).unwrap();
    let env = Env::default();
    let ctx = Context::at(Home::under(&root.path().join("home")), &env, &Silent).unwrap();
    let file = root.path().join("sbx.toml");
    fs::write(&file, after).unwrap();
    let project = || PolicySources::shared(&ctx.home, Some(&file)).unwrap().project;
    Trust::grant(&ctx.home, &file, &project(), &[]).unwrap();
    inherited::follow_project(&ctx, &mut spec, &project(), &Default::default()).unwrap();
    spec
}

#[test]
fn a_flag_still_outranks_the_project_in_a_new_guest() {
    let project = "unmask = ['.env', 'b']\nmemory = '700m'";
    let mut flags = CreateOptions { memory: Some(Size::mib(600)), ..CreateOptions::default() };
    flags.guard.mask.push(".env".into());
    let spec = followed(project, flags, project);
    assert_eq!(
        (spec.guard.mask, spec.guard.unmask, spec.memory),
        (vec![".env".into()], vec!["b".into()], Size::mib(600))
    );
}

#[test]
fn a_new_guest_loses_what_the_project_has_dropped_and_gains_what_it_has_added() {
    let other = tempfile::tempdir().unwrap();
    let before = format!("unmask = ['a']\nmask = ['b']\npublish = ['1:1']\nmounts = [{:?}]", other.path());
    let mut flags = CreateOptions::default();
    flags.guard.mask.push("b".into());
    let spec = followed(&before, flags, "mask = ['c']\npublish = ['2:2']\nmemory = '700m'");
    assert_eq!((spec.guard.mask, spec.guard.unmask), (vec!["c".into(), "b".into()], vec![]));
    assert_eq!((spec.ports, spec.workspaces.len(), spec.memory), (vec!["2:2".parse().unwrap()], 1, Size::mib(700)));
}
