//! Gives an image the user `agent`.

use super::Root;
use crate::tree::{Attributes, with_mode};
use anyhow::Result;
use sbx_protocol::{AGENT_HOME, AGENT_ID, AGENT_USER};

/// The same as in sbx's own base.
const SUDOERS: &str = "Defaults !env_reset, !fqdn\nagent ALL=(ALL:ALL) NOPASSWD: ALL\n";

fn field(line: &str, number: usize) -> &str {
    line.split(':').nth(number).unwrap_or_default()
}

/// `agent` comes before any other with its number, so that is the name which programs show.
fn with_agent<'a>(lines: impl Iterator<Item = &'a str>, root: &'a str, agent: &'a str) -> String {
    let mut lines = Vec::from_iter(lines.filter(|line| field(line, 0) != AGENT_USER));
    let id = AGENT_ID.to_string();
    if !lines.iter().any(|line| field(line, 0) == "root") {
        lines.insert(0, root);
    }
    lines.insert(lines.iter().position(|line| field(line, 2) == id).unwrap_or(lines.len()), agent);
    lines.join("\n") + "\n"
}

/// The agent joins the groups of the image's own first user, which often own its toolchains.
fn joined(group: &str, passwd: &str) -> Vec<String> {
    let first_user = passwd.lines().find(|line| field(line, 2).parse() == Ok(AGENT_ID));
    let join = |line: &str| {
        let has = |name| field(line, 3).split(',').any(|member| member == name);
        let is_theirs = first_user.is_some_and(|user| has(field(user, 0)));
        if is_theirs && !has(AGENT_USER) { format!("{line},{AGENT_USER}") } else { line.into() }
    };
    group.lines().map(join).collect()
}

pub fn add_agent(root: &mut Root) -> Result<()> {
    let [passwd, group, shadow] =
        ["/etc/passwd", "/etc/group", "/etc/shadow"].map(|path| root.text(path).unwrap_or_default());
    let group = joined(&group, &passwd);
    let user = format!("{AGENT_USER}:x:{AGENT_ID}:{AGENT_ID}::{AGENT_HOME}:/bin/bash");
    let own_group = format!("{AGENT_USER}:x:{AGENT_ID}:");
    for (path, mode, text) in [
        ("/etc/passwd", 0o644, with_agent(passwd.lines(), "root:x:0:0::/root:/bin/sh", &user)),
        ("/etc/group", 0o644, with_agent(group.iter().map(String::as_str), "root:x:0:", &own_group)),
        ("/etc/shadow", 0o600, with_agent(shadow.lines(), "root:*:::::::", &format!("{AGENT_USER}:*:::::::"))),
    ] {
        let attributes = root.tree.find(path).map_or(with_mode(mode), |old| old.attributes);
        root.write(path, attributes, &text)?;
    }
    root.write("/etc/sudoers.d/agent", with_mode(0o440), SUDOERS)?;
    root.folder(AGENT_HOME, Attributes { uid: AGENT_ID, gid: AGENT_ID, ..with_mode(0o755) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_takes_uid_1000_and_the_groups_of_whoever_had_it() {
        let passwd = "agent:x:5:5\r\nnode:x:1000:1000\n";
        assert_eq!(
            with_agent(passwd.lines(), "root:x:0", "agent:x:1000"),
            "root:x:0\nagent:x:1000\nnode:x:1000:1000\n"
        );
        let groups = joined("a:x:1:node\nb:x:2:nodes\nc:x:3:node,agent\nbroken", passwd);
        assert_eq!(groups, ["a:x:1:node,agent", "b:x:2:nodes", "c:x:3:node,agent", "broken"]);
    }
}
