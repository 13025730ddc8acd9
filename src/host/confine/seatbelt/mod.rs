//! The Seatbelt profile of each role. No role may use the network or start a process.

use super::{Access, Role};
use anyhow::{Result, ensure};
use std::ffi::CString;

const EVERY_ROLE: &str = include_str!("every_role.sb");
const FILE_SERVER: &str = r#"
(deny dynamic-code-generation)
(allow mach-lookup (global-name "com.apple.FSEvents"))
"#;
/// Hypervisor.framework needs no rule. TCG generates code.
const QEMU: &str = r#"
(allow dynamic-code-generation)
(allow file-write-data (literal "/dev/null"))
"#;

pub struct Profile {
    pub text: String,
    /// Names and paths. A path is never part of the text, so no name of a folder can add a rule.
    pub parameters: Vec<(CString, CString)>,
}

impl Profile {
    /// The paths must be absolute, with no link in them.
    pub fn new(role: Role, grants: Vec<(CString, Access)>) -> Result<Self> {
        let (own_rules, grants) = match role {
            Role::FileServer => (FILE_SERVER, grants),
            Role::Qemu => (QEMU, grants),
            // It opens nothing.
            Role::Vmm => ("", Vec::new()),
        };
        let mut profile = Self { text: [EVERY_ROLE, own_rules].concat(), parameters: Vec::new() };
        for (number, (path, access)) in grants.into_iter().enumerate() {
            ensure!(path.as_bytes().starts_with(b"/"), "{path:?} is not an absolute path");
            let name = format!("GRANT_{number}");
            profile.text += &format!("(allow {} (subpath (param \"{name}\")))\n", operations(access));
            profile.parameters.push((CString::new(name)?, path));
        }
        Ok(profile)
    }
}

fn operations(access: Access) -> &'static str {
    match access {
        Access::Read => "file-read*",
        Access::Execute => "file-read* file-map-executable process-exec",
        Access::Write => "file-read* file-write* file-link file-clone",
        Access::Device => "file-read* file-write-data file-ioctl",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each top-level rule on one line, without comments.
    fn rules(role: Role, grants: &[(&str, Access)]) -> Vec<String> {
        let grants = grants.iter().map(|&(path, access)| (CString::new(path).unwrap(), access));
        let text = Profile::new(role, grants.collect()).unwrap().text;
        let mut rules: Vec<String> = Vec::new();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with(';')) {
            match line.strip_prefix("   ") {
                Some(rest) => *rules.last_mut().unwrap() += rest,
                None => rules.push(line.into()),
            }
        }
        rules
    }

    fn allowed(role: Role, grants: &[(&str, Access)], word: &str) -> Vec<String> {
        rules(role, grants).into_iter().filter(|rule| rule.starts_with("(allow") && rule.contains(word)).collect()
    }

    #[test]
    fn every_profile_denies_by_default_and_is_well_formed() {
        for role in [Role::FileServer, Role::Vmm, Role::Qemu] {
            let rules = rules(role, &[("/a", Access::Write)]);
            assert_eq!(rules[..2], ["(version 1)", "(deny default)"]);
            for rule in rules {
                assert_eq!(rule.matches('(').count(), rule.matches(')').count(), "{rule}");
                assert!(rule.matches('"').count() % 2 == 0, "{rule}");
            }
        }
    }

    #[test]
    fn no_role_gets_the_network_a_new_process_or_the_users_files() {
        let grants = [Access::Read, Access::Execute, Access::Write, Access::Device].map(|access| ("/a", access));
        let forbidden =
            ["network", "socket", "fork", "default", "iokit", "/Users", r#"(subpath "/")"#, r#""/System")"#, "/Data"];
        for role in [Role::FileServer, Role::Vmm, Role::Qemu] {
            for word in forbidden {
                assert_eq!(allowed(role, &grants, word), [""; 0], "{role:?}");
            }
        }
    }

    #[test]
    fn only_a_writable_grant_can_be_written_and_only_an_executable_one_run() {
        let grants = [("/a", Access::Read), ("/b", Access::Write), ("/c", Access::Execute)];
        let only_rule_is_for =
            |word, name| matches!(&allowed(Role::FileServer, &grants, word)[..], [rule] if rule.contains(name));
        assert!(only_rule_is_for("file-write", "GRANT_1") && only_rule_is_for("process-exec", "GRANT_2"));
    }

    #[test]
    fn a_path_is_a_parameter_and_never_text() {
        let path = c"/odd \")) (allow default) ;\n\\";
        let profile = Profile::new(Role::FileServer, vec![(path.into(), Access::Read)]).unwrap();
        assert!(!profile.text.contains("odd"));
        assert!(profile.text.ends_with("(allow file-read* (subpath (param \"GRANT_0\")))\n"));
        assert_eq!(profile.parameters, [(c"GRANT_0".into(), path.into())]);
    }

    #[test]
    fn a_relative_path_is_refused() {
        assert!([c"", c"a"].iter().all(|&path| Profile::new(Role::Qemu, vec![(path.into(), Access::Read)]).is_err()));
    }
}
